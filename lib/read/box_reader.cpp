#include "lib/read/box_reader.hpp"

#include <algorithm>
#include <cstring>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/numeric/element_values.hpp"

namespace shardkit {

/// A part of one chunk on its way into a box.
struct BoxReader::Gather {
  OpenTensor& tensor;
  ChunkRef chunk;
  uint32_t record;
  View view;  ///< Where the part lies in the record.
  DType dtype;
  Shape sizes;  ///< The sizes of what is left to do; halved and restored as the work divides.
  Shape to_strides = {};
  /// True if the chunk is alone in its record and has each byte of it once, so its reads simply add
  /// up.
  bool fills_record = false;
  /// True while the part is gathered in the order in which it is stored, and will be transposed
  /// afterwards.
  bool keeps_stored_order = false;

  [[nodiscard]] bool flips_signs() const { return view.conjugate || view.negate; }
  [[nodiscard]] int64_t used_bytes() const { return volume(sizes) * element_bytes(dtype); }
  /// The range from the part's first byte to its last.
  [[nodiscard]] ByteRange span() const {
    const int64_t width = element_bytes(dtype);
    return {view.offset * width, strided_span(sizes, view.strides).value() * width};
  }
  [[nodiscard]] bool is_one_run() const {
    if (!keeps_stored_order) {
      return is_row_major(sizes, view.strides) && is_row_major(sizes, to_strides);
    }
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] > 1 && view.strides[dim] != to_strides[dim]) return false;
    }
    return span().length == used_bytes();
  }
  [[nodiscard]] bool needs_transposing() const {
    return !keeps_stored_order && is_transposed(sizes, view.strides);
  }

  /// The dim with the largest stride, so that the runs in the record stay whole.
  [[nodiscard]] size_t dim_to_halve() const {
    // With fewer runs than this at a time, a transposition writes only parts of cache lines.
    constexpr int64_t kLeastTransposedRuns = 32;
    const bool spares_last = needs_transposing() && sizes.back() < 2 * kLeastTransposedRuns &&
                             volume(sizes) > sizes.back();
    size_t dim = 0;
    for (size_t other = 1; other < sizes.size() - (spares_last ? 1 : 0); ++other) {
      if (sizes[other] > 1 && (sizes[dim] == 1 || view.strides[other] > view.strides[dim])) {
        dim = other;
      }
    }
    return dim;
  }
};

/// Parts that follow each other both in a shared record and in the box, as the boxes of a flat
/// range do. They wait to be read with one request.
struct BoxReader::Run {
  Gather first;
  std::span<char> into;
};

namespace {

bool holds_last_element(BoxView box, BoxView chunk) {
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    if (box.end(dim) < chunk.end(dim)) return false;
  }
  return true;
}

/// The copy from a part of a chunk that has a view of its own, to the start of a buffer.
StridedCopy copy_of_part(const StateDict& state_dict, ChunkRef chunk, const Box& part,
                         Shape to_strides) {
  const View& view = state_dict.own_view(chunk.chunk());
  return {.sizes = part.sizes,
          .from_offset = view.offset + offset_in(chunk.box(), view.strides, part.offsets),
          .from_strides = view.strides,
          .to_strides = std::move(to_strides)};
}

/// Whether the chunks lie in one computed record just as they lie in their tensor.
bool show_one_computed_record(const StateDict& state_dict, const Entry& entry,
                              std::span<const uint32_t> chunks) {
  const uint32_t record = entry.chunks()[chunks[0]].record;
  if (state_dict.computed(record) == nullptr) return false;
  const Box whole = whole_box(entry.shape);
  View in_place{.strides = row_major_strides(entry.shape)};
  return std::ranges::all_of(chunks, [&](uint32_t number) {
    const Chunk& chunk = entry.chunks()[number];
    in_place.offset = offset_in(whole, in_place.strides, entry.boxes()[number].offsets());
    return chunk.record == record && state_dict.own_view(chunk) == in_place;
  });
}

/// Makes the strides of a part with `sizes` skip the indices that `grid` does.
void take_steps_of(const Grid& grid, Dims sizes, Shape& strides) {
  for (size_t dim = 0; dim < grid.ndim(); ++dim) {
    if (sizes[dim] > 1) strides[dim] *= grid.steps[dim];
  }
}

}  // namespace

std::vector<uint32_t> BoxReader::chunks_crossing(const Entry& entry, BoxView box) {
  if (indexed_entry_ != &entry) {
    index_.emplace(entry.boxes());
    indexed_entry_ = &entry;
    input_indexes_.clear();
  }
  std::vector<uint32_t> chunks = index_->find(box);
  // The search also finds an empty chunk that lies inside the box, and that may have no record.
  std::erase_if(chunks, [&](uint32_t chunk) { return entry.boxes()[chunk].empty(); });
  return chunks;
}

void BoxReader::announce(const Entry& entry, BoxView box) {
  constexpr int64_t kHeaderBytes = 4 * kKiB;
  for (const uint32_t index : chunks_crossing(entry, box)) {
    const ChunkRef chunk{&entry, index};
    const uint32_t number = chunk.chunk().record;
    const Record& record = source_.state_dict().record(number);
    if (record.computed != kNone) continue;
    if (chunk.has_own_view() && source_.is_shared(number)) {
      if (record.codec == Codec::none) announce_part(chunk, box);
    } else if (record.stored.length <= 2 * source_.budget().request_bytes &&
               contains(box, chunk.box())) {
      const int64_t unused_bytes = record.stored.length - entry.box_bytes(chunk.box());
      if (!chunk.has_own_view() || unused_bytes <= (record.bare ? 0 : kHeaderBytes)) {
        small_records_.push_back(number);
      }
    } else if (source_.requests().is_slow() && !source_.is_shared(number) &&
               !open_.contains(number)) {
      unopened_records_.push_back(number);
    }
  }
}

void BoxReader::announce_part(ChunkRef chunk, BoxView box) {
  const Gather job = with_file_context(
      source_.state_dict(), chunk, [&] { return locate(chunk, intersection(chunk.box(), box)); });
  // A part with gaps may be long, since those that it is interleaved with fill them.
  const Budget& budget = source_.budget();
  const ByteRange span = job.span();
  const bool has_gaps = span.length > job.used_bytes();
  if (!job.flips_signs() &&
      span.length <= 2 * (has_gaps ? budget.tile_bytes : budget.request_bytes)) {
    windows_.want(chunk, span, job.used_bytes());
  }
}

void BoxReader::read_ahead() {
  const std::span<char> room =
      records_.read_ahead(std::exchange(small_records_, {}), std::exchange(unopened_records_, {}));
  windows_.fill(room, [&](ChunkRef chunk, int64_t offset, std::span<char> into) {
    with_file_context(source_.state_dict(), chunk, [&] {
      OpenTensor& tensor = open(chunk).tensor;
      tensor.read(offset, into);
      note_bytes(chunk.chunk().record, tensor, offset, view_of(into), nullptr);
    });
  });
}

void BoxReader::read(const Entry& entry, BoxView box, char* out) {
  const std::vector<uint32_t> chunks = chunks_crossing(entry, box);
  if (chunks.size() > 1 && show_one_computed_record(source_.state_dict(), entry, chunks)) {
    // Making the box chunk by chunk would only shorten the reads of the inputs.
    const ChunkRef first{&entry, chunks[0]};
    read_computed(
        first,
        copy_of_part(source_.state_dict(), first, box.copy(), row_major_strides(box.sizes())), out);
    return;
  }
  std::optional<Run> run;
  for (const uint32_t index : chunks) read_part({&entry, index}, box, out, run);
  finish_run(run);
}

void BoxReader::read(ChunkRef chunk, BoxView box, char* out) {
  std::optional<Run> run;
  read_part(chunk, box, out, run);
  finish_run(run);
}

BoxReader::Open& BoxReader::open(ChunkRef chunk) {
  // A quarter of the memory for streams stays free, for unpacking the records that find no room.
  // Another quarter goes to the unpacked records that threads share, if there are any.
  const int64_t quarters = source_.unpacked_records() != nullptr ? 2 : 3;
  const int64_t room = source_.budget().stream_bytes * quarters / 4 - open_bytes_;
  const auto [found, is_new] = open_.try_emplace(chunk.chunk().record, records_, chunk, room);
  if (is_new) open_bytes_ += found->second.charged_bytes;
  if (const std::string& type = found->second.tensor.header().foreign_type; !type.empty()) {
    throw_cannot_run("the values of {} cannot be read: it is a {}", quote(chunk.entry->key),
                     printable(type));
  }
  return found->second;
}

BoxReader::Gather BoxReader::locate(ChunkRef chunk, Box part) {
  OpenTensor& tensor = open(chunk).tensor;
  const Chunk& where = chunk.chunk();
  const int64_t data_bytes = tensor.header().data.bytes.length;
  Gather job{.tensor = tensor,
             .chunk = chunk,
             .record = where.record,
             .view = source_.state_dict().view_of(where, tensor.header()),
             .dtype = chunk.entry->dtype,
             .sizes = std::move(part.sizes)};
  if (chunk.has_own_view()) require_view_fits(job.view, chunk.box().sizes(), job.dtype, data_bytes);
  job.view.offset += offset_in(chunk.box(), job.view.strides, part.offsets);
  job.fills_record = !source_.is_shared(where.record) &&
                     chunk.entry->box_bytes(chunk.box()) == data_bytes &&
                     is_dense(chunk.box().sizes(), job.view.strides);
  return job;
}

void BoxReader::read_part(ChunkRef chunk, BoxView box, char* out, std::optional<Run>& run) {
  Box part = intersection(chunk.box(), box);
  if (BoxView(part).empty()) return;
  Shape to_strides = row_major_strides(box.sizes());
  char* const to =
      out + offset_in(box, to_strides, part.offsets) * element_bytes(chunk.entry->dtype);
  if (source_.state_dict().computed(chunk.chunk().record) != nullptr) {
    read_computed(chunk, copy_of_part(source_.state_dict(), chunk, part, to_strides), to);
    return;
  }
  with_file_context(source_.state_dict(), chunk, [&] {
    Gather job = locate(chunk, std::move(part));
    job.to_strides = std::move(to_strides);
    if (source_.is_shared(job.record)) {
      job.tensor.note_delivered(job.used_bytes());
      deliver(job, to, run);
      return;
    }
    gather(job, job.view.offset, to);
    if (holds_last_element(box, chunk.box())) {
      job.tensor.finish();
      open_bytes_ -= open_.at(job.record).charged_bytes;
      open_.erase(job.record);
    }
  });
}

void BoxReader::read_computed(ChunkRef chunk, const StridedCopy& copy, char* out) {
  if (computing_ == computed_readers_.size()) {
    computed_readers_.emplace_back(records_, std::bind_front(&BoxReader::read_input, this));
  }
  ComputedReader& reader = computed_readers_[computing_];
  ++computing_;
  try {
    reader.read(chunk, copy, out);
  } catch (...) {
    --computing_;
    throw;
  }
  --computing_;
}

/// The source treats each record of an input as shared, so any reads of it may overlap.
void BoxReader::read_input(const Entry& input, const Grid& wanted, char* out) {
  const StateDict& state_dict = source_.state_dict();
  const BoxIndex& index = input_indexes_.try_emplace(&input, input.boxes()).first->second;
  const Shape to_strides = row_major_strides(wanted.sizes);
  const Box all = whole_box(wanted.sizes);
  std::optional<Run> run;
  for (const uint32_t number : index.find(wanted.bounds())) {
    const ChunkRef chunk{&input, number};
    Box part = wanted.part_in(chunk.box());
    if (BoxView(part).empty()) continue;
    char* const to = out + offset_in(all, to_strides, part.offsets) * element_bytes(input.dtype);
    // From here on the part starts at its first index in the input, and no longer in the grid.
    for (size_t dim = 0; dim < wanted.ndim(); ++dim) {
      part.offsets[dim] = wanted.index(dim, part.offsets[dim]);
    }
    if (state_dict.computed(chunk.chunk().record) != nullptr) {
      StridedCopy copy = copy_of_part(state_dict, chunk, part, to_strides);
      take_steps_of(wanted, copy.sizes, copy.from_strides);
      read_computed(chunk, copy, to);
      continue;
    }
    with_file_context(state_dict, chunk, [&] {
      Gather job = locate(chunk, std::move(part));
      take_steps_of(wanted, job.sizes, job.view.strides);
      job.to_strides = to_strides;
      job.tensor.note_delivered(job.used_bytes());
      source_.note_input_bytes(job.record, job.used_bytes());
      deliver(job, to, run);
    });
  }
  finish_run(run);
}

/// Takes a part of a shared record from a window, or adds it to the run, or else gathers it.
void BoxReader::deliver(Gather& job, char* to, std::optional<Run>& run) {
  const ByteRange span = job.span();
  if (const char* from = job.flips_signs() ? nullptr : windows_.find(job.record, span)) {
    if (job.is_one_run()) {
      std::memcpy(to, from, span.length);
    } else {
      copy_strided(to, job.to_strides, from, job.view.strides, job.sizes, element_bytes(job.dtype));
    }
    return;
  }
  if (job.flips_signs() || !job.is_one_run()) {
    finish_run(run);
    gather(job, job.view.offset, to);
    return;
  }
  const bool follows = run && run->first.record == job.record &&
                       run->into.data() + run->into.size() == to &&
                       run->first.span().offset + std::ssize(run->into) == span.offset;
  if (follows) {
    run->into = {run->into.data(), run->into.size() + span.length};
    return;
  }
  finish_run(run);
  run.emplace(Run{std::move(job), {to, static_cast<size_t>(span.length)}});
}

void BoxReader::finish_run(std::optional<Run>& run) {
  if (!run) return;
  Run& waiting = *run;
  with_file_context(source_.state_dict(), waiting.first.chunk, [&] {
    fetch(waiting.first, waiting.first.view.offset, waiting.into,
          {.exact = true, .in_place = true});
  });
  run.reset();
}

void BoxReader::gather(Gather& job, int64_t from_element, char* to) {
  const Shape& strides = job.view.strides;
  const int64_t width = element_bytes(job.dtype);
  const int64_t count = volume(job.sizes);
  if (job.is_one_run()) {
    fetch(job, from_element, {to, static_cast<size_t>(count * width)},
          {.exact = true, .in_place = true});
    return;
  }

  const int64_t stage_bytes = source_.budget().tile_bytes / 2;
  const int64_t span = strided_span(job.sizes, strides).value();
  if (span * width <= stage_bytes && reads_through_gaps(job, span)) {
    const std::span<char> staged = strided_.get(stage_bytes).first(span * width);
    fetch(job, from_element, staged, {.exact = span == count});
    copy_strided(to, job.to_strides, staged.data(), strides, job.sizes, width);
    return;
  }
  if (count * width <= stage_bytes && job.needs_transposing()) {
    return gather_and_transpose(job, from_element, to);
  }

  const size_t dim = job.dim_to_halve();
  const int64_t size = job.sizes[dim];
  job.sizes[dim] = size / 2;
  gather(job, from_element, to);
  job.sizes[dim] = size - size / 2;
  gather(job, from_element + size / 2 * strides[dim], to + size / 2 * job.to_strides[dim] * width);
  job.sizes[dim] = size;
}

/// Reading through a short gap is cheaper than making another request.
bool BoxReader::reads_through_gaps(const Gather& job, int64_t span) const {
  const int64_t gap_bytes = span * element_bytes(job.dtype) - job.used_bytes();
  if (gap_bytes <= 0) return true;
  const int64_t gaps = count_gaps(job.sizes, job.view.strides);
  // The gaps of a transposed tensor hold its other tiles, which would be read again and again.
  constexpr int64_t kLeastWorthARequest = 256;
  const bool is_transposing = job.keeps_stored_order || job.needs_transposing();
  if (is_transposing && !source_.requests().is_slow() &&
      job.used_bytes() >= (gaps + 1) * kLeastWorthARequest) {
    return false;
  }
  return gap_bytes <= gaps * source_.short_gap_bytes(job.record);
}

/// Many runs are read before any is moved, since a single one would write a cache line an element.
void BoxReader::gather_and_transpose(Gather& job, int64_t from_element, char* to) {
  char* const staged = in_stored_order_.get(source_.budget().tile_bytes / 2).data();
  Gather as_stored = job;
  as_stored.to_strides = dense_strides_like(job.sizes, job.view.strides);
  as_stored.keeps_stored_order = true;
  gather(as_stored, from_element, staged);
  copy_strided(to, job.to_strides, staged, as_stored.to_strides, job.sizes,
               element_bytes(job.dtype));
}

void BoxReader::fetch(Gather& job, int64_t from_element, std::span<char> into,
                      FetchOptions options) {
  const int64_t offset = from_element * element_bytes(job.dtype);
  job.tensor.read(offset, into);
  // A computation may change what it reads, or read something else to the same place.
  const bool stays_as_read =
      options.in_place && !job.flips_signs() && !job.keeps_stored_order && computing_ == 0;
  KnownCrcs* const known = stays_as_read ? &known_crcs_ : nullptr;
  if (!job.fills_record) {
    note_bytes(job.record, job.tensor, offset, view_of(into), known);
  } else if (options.exact && job.tensor.checked_by_caller()) {
    const uint32_t crc = known != nullptr ? known->learn(view_of(into)) : crc_of(view_of(into));
    source_.note_read(job.record, job.tensor.header().data, {offset, std::ssize(into)}, crc);
  }
  if (job.flips_signs()) apply_signs(job.dtype, into, job.view.conjugate, job.view.negate);
}

void BoxReader::note_bytes(uint32_t record, const OpenTensor& tensor, int64_t offset,
                           std::string_view bytes, KnownCrcs* known) {
  if (!tensor.checked_by_caller() || source_.state(record) == RecordState::waived) return;
  try {
    source_.note_bytes(record, tensor.header().data, offset, bytes, known);
  } catch (const Fault& fault) {
    // Which chunk brings a record's last byte is a matter of timing, and must not show.
    throw DamagedError(
        {record_finding(source_.state_dict(), source_.first_chunk_in(record), fault)});
  }
}

void BoxReader::finish() {
  for (auto& item : open_) {
    with_file_context(source_.state_dict(), item.second.chunk,
                      [&] { item.second.tensor.finish(); });
  }
  windows_.clear();
  open_.clear();
  open_bytes_ = 0;
  records_.drop_scratch();
}

}  // namespace shardkit
