#include "lib/check/zeroed_ranges.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/numeric/zeros.hpp"

namespace shardkit {
namespace {

constexpr int64_t kFilePageBytes = 4 * kKiB;
/// A lost page that two chunks share has at least this much in one of them.
constexpr int64_t kLeastRunBytes = kFilePageBytes / 2;

}  // namespace

std::optional<UncheckedChunk> UncheckedChunk::of(const StateDict& state_dict, ChunkRef chunk) {
  const Entry& entry = *chunk.entry;
  const BoxView box = chunk.box();
  if (box.empty() || !chunk.has_own_view()) return std::nullopt;
  const Record& record = state_dict.record(chunk.chunk().record);
  if (!record.bare || record.crc != 0 || record.codec != Codec::none || record.computed != kNone) {
    return std::nullopt;
  }
  const DataFile& file = state_dict.file(record.file);
  const View& view = state_dict.own_view(chunk.chunk());
  if (file.synthetic || view.negate || view.conjugate || !is_row_major(box.sizes(), view.strides) ||
      !same_dims(box.sizes().subspan(1), Dims(entry.shape).subspan(1))) {
    return std::nullopt;
  }
  const int64_t width = shardkit::element_bytes(entry.dtype);
  const ByteRange in_file{record.stored.offset + view.offset * width, entry.box_bytes(box)};
  return UncheckedChunk{.in_file = in_file,
                        .row_bytes = entry.shape.back() * width,
                        .element_bytes = width,
                        .ends_file = in_file.offset + in_file.length == file.content->size()};
}

void ZeroRuns::Tally::merge(const Tally& other) {
  has_other_runs = has_other_runs || other.has_other_runs;
  if (other.first_lost &&
      (!first_lost || other.first_lost->in_file.offset < first_lost->in_file.offset)) {
    first_lost = other.first_lost;
  }
}

void ZeroRuns::add(const UncheckedChunk& chunk, int64_t offset, std::string_view bytes) {
  const auto add_at_end = [&](ByteRange run) {
    if (std::ssize(bytes) == chunk.in_file.length) {
      judge(chunk, run);
    } else if (run.length > 0) {
      open_.push_back(run);
    }
  };
  // Runs consist of whole elements, since many a value has a zero byte.
  const int64_t width = chunk.element_bytes;
  const auto zeros_from = [&](int64_t at) {
    return static_cast<int64_t>(count_leading_zero_bytes(bytes.substr(at))) / width * width;
  };
  const auto zeros_before = [&](int64_t at) {
    return static_cast<int64_t>(count_trailing_zero_bytes(bytes.substr(0, at))) / width * width;
  };
  const int64_t size = std::ssize(bytes);
  const int64_t head = zeros_from(0);
  add_at_end({offset, head});
  if (head == size) return;
  const int64_t tail = size - zeros_before(size);
  add_at_end({offset + tail, size - tail});

  // Every run that is long enough has one of the probed elements. The last byte has the exponent.
  for (int64_t probe = head; probe < tail; probe += kLeastRunBytes) {
    const int64_t rest = bytes[probe + width - 1] == 0 ? zeros_from(probe) : 0;
    if (rest == 0) continue;
    const int64_t begin = probe - zeros_before(probe);
    probe += rest;
    judge(chunk, {offset + begin, probe - begin});
  }
}

void ZeroRuns::judge(const UncheckedChunk& chunk, ByteRange run) {
  const int64_t begin = run.offset;
  const int64_t end = run.offset + run.length;
  const int64_t origin = chunk.in_file.offset;
  const bool ends_chunk = end == origin + chunk.in_file.length;
  const bool ends_file = ends_chunk && chunk.ends_file;
  if (run.length < kLeastRunBytes && !(ends_file && run.length > chunk.row_bytes)) return;

  // A page may end within an element, and a value beside a run may happen to be zero.
  const int64_t slack = 2 * chunk.element_bytes;
  const bool begins_with_page = (begin + slack) % kFilePageBytes <= 2 * slack;
  const bool ends_with_page = (end + slack) % kFilePageBytes <= 2 * slack;
  const bool is_whole_rows =
      round_up(begin - origin, chunk.row_bytes) - (begin - origin) <= slack &&
      (end - origin) % chunk.row_bytes <= slack;
  const bool looks_lost =
      ends_file || ((begins_with_page || begin == origin) && (ends_with_page || ends_chunk));
  // Long rows, and a run that has only one end within its chunk, fit the pages by mere chance.
  const bool may_be_chance = chunk.row_bytes >= kFilePageBytes || begin == origin || ends_chunk;
  const ZeroedRange range{run, is_whole_rows && may_be_chance};
  (is_whole_rows ? of_whole_rows_ : within_rows_)
      .merge(looks_lost ? Tally{.first_lost = range} : Tally{.has_other_runs = true});
}

void ZeroRuns::merge(const ZeroRuns& other) {
  of_whole_rows_.merge(other.of_whole_rows_);
  within_rows_.merge(other.within_rows_);
  open_.insert(open_.end(), other.open_.begin(), other.open_.end());
}

bool ZeroRuns::empty() const {
  const auto is_empty = [](const Tally& runs) { return !runs.first_lost && !runs.has_other_runs; };
  return open_.empty() && is_empty(of_whole_rows_) && is_empty(within_rows_);
}

std::optional<ZeroedRange> ZeroRuns::find_lost_range(const UncheckedChunk& chunk) && {
  std::ranges::sort(open_, {}, &ByteRange::offset);
  for (size_t next = 0; next < open_.size();) {
    ByteRange run{open_[next].offset, 0};
    for (; next < open_.size() && open_[next].offset == run.offset + run.length; ++next) {
      run.length += open_[next].length;
    }
    judge(chunk, run);
  }
  // Among many runs that the model has of itself, one will fit the pages.
  if (within_rows_.has_other_runs) return std::nullopt;
  if (within_rows_.first_lost || of_whole_rows_.has_other_runs) return within_rows_.first_lost;
  return of_whole_rows_.first_lost;
}

}  // namespace shardkit
