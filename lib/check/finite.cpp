#include "lib/check/finite.hpp"

#include <cmath>
#include <span>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/read/walk.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

NonFinite count_in_tile(const Entry& entry, const Tile& tile, std::vector<double>& numbers) {
  const DTypeTraits& traits = traits_of(entry.dtype);
  const int64_t padded_to = entry.shape.size() == 1 ? entry.traits().padded_to : 0;
  NonFinite found;
  if (are_all_finite(entry.dtype, tile.elements)) return found;
  for (int64_t done = 0; done * traits.bytes < std::ssize(tile.elements); done += kDecodeBlock) {
    decode_numbers(entry.dtype,
                   tile.elements.substr(done * traits.bytes, kDecodeBlock * traits.bytes), numbers);
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      if (std::isfinite(numbers[i])) continue;
      if (!found.any()) {
        found.first = offset_in(whole_box(entry.shape), row_major_strides(entry.shape),
                                position_in(tile.box, done + i / traits.components));
      }
      found.is_in_values =
          found.is_in_values || padded_to == 0 || (tile.box.begin(0) + done + i) % padded_to == 0;
      if (std::isnan(numbers[i])) {
        ++found.nans;
      } else {
        ++found.infinities;
      }
    }
  }
  return found;
}

/// Counts NaN and infinity in this team member's share of each item, and shows the tiles to `zeros`
/// too, if that is set. Throws DamagedError.
std::vector<NonFinite> count_non_finite(Source& source, std::span<const WalkItem> items,
                                        ZeroWatcher* zeros = nullptr) {
  std::vector<NonFinite> found(items.size());
  std::vector<std::vector<double>> numbers(source.budget().workers);
  std::mutex mutex;
  ProgressMeter progress(source.runtime(), walk_bytes(source, items));
  const auto take = [&](int worker, const Tile& tile) {
    const NonFinite in_tile = count_in_tile(*items[tile.item].entry, tile, numbers[worker]);
    if (zeros != nullptr) zeros->take(tile);
    const std::lock_guard lock(mutex);
    found[tile.item].merge(in_tile);
  };
  walk_tensors(source, items, {.take = take}, progress);
  return found;
}

/// "2 NaN and 0 Inf, the first at [1, 0]"
std::string describe_non_finite(const Entry& entry, const NonFinite& found) {
  return fmt::format("{} NaN and {} Inf, the first at {}", format_count(found.nans),
                     format_count(found.infinities),
                     format_shape(position_in(whole_box(entry.shape), found.first)));
}

/// A state dict whose entries are `tensors`, in order, so that the usual walk can read them.
StateDict state_dict_of_inner_tensors(const Origin& origin, DataFile record,
                                      std::span<const InnerTensor> tensors) {
  StateDictBuilder builder({.path = origin.path, .folder = origin.folder});
  const uint32_t file = builder.add_file(std::move(record));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorHeader& header = tensors[i].header;
    Entry entry({.key = std::to_string(i), .dtype = header.dtype, .shape = header.shape});
    // The record gets no CRC, since the scan has checked these bytes.
    entry.add_chunk(
        whole_box(header.shape),
        {.record = builder.add_record({.stored = header.data.bytes, .file = file, .bare = true}),
         .view = builder.add_view(header.view)});
    builder.add_entry(std::move(entry));
  }
  return std::move(builder).finish();
}

/// Looks into one record after another, each with all of this process's threads.
class InnerChecker {
 public:
  explicit InnerChecker(Source& source)
      : source_(source),
        state_dict_(source.state_dict()),
        runtime_(source.runtime()),
        reader_(source) {
    runtime_.team = &solo_team();
    runtime_.progress = nullptr;
  }

  std::optional<Finding> check(ChunkRef chunk) {
    reader_.drop_scratch();
    if (state_dict_.record(chunk.chunk().record).bare) return not_looked_at(*chunk.entry);
    try {
      return check_record(chunk);
    } catch (const Fault& fault) {
      if (fault.code() == Code::limit) return not_looked_at(*chunk.entry);
      return record_finding(state_dict_, chunk, fault);
    }
  }

 private:
  std::optional<Finding> check_record(ChunkRef chunk) {
    const Entry& entry = *chunk.entry;
    const DataFile record{.name = state_dict_.file_of(chunk.chunk()).name,
                          .content = reader_.plain(chunk, source_.budget().request_bytes),
                          .synthetic = true};
    const InnerFloats floats = reader_.parser_of(chunk).find_inner_floats(*record.content);
    const StateDict inner =
        state_dict_of_inner_tensors(state_dict_.origin_of(entry), record, floats.tensors);
    // Only a tensor that is past the limits gives that state dict a finding.
    if (!inner.findings().empty()) return not_looked_at(entry);
    if (const std::optional<std::string> message = look_at(inner, floats.tensors)) {
      Finding finding = make_finding(Code::non_finite,
                                     {.key = entry.key, .file = record.name, .message = *message});
      if (chunk.box().ndim() > 0) finding.region = chunk.box().copy();
      return finding;
    }
    // A subclass may keep its floats as plain bits, and then only its own code can decode them.
    const bool is_encoded = entry.is_tensor && is_floating(entry.dtype) && floats.tensors.empty();
    if (!floats.complete || is_encoded) return not_looked_at(entry);
    return std::nullopt;
  }

  /// Says which of the tensors are not finite, if any.
  [[nodiscard]] std::optional<std::string> look_at(const StateDict& inner,
                                                   std::span<const InnerTensor> tensors) const {
    Source source(inner, runtime_);
    read_storage_layouts(source);
    std::vector<WalkItem> items;
    for (const Entry& entry : inner.entries()) items.push_back({.entry = &entry});
    const std::vector<NonFinite> found = count_non_finite(source, items);
    const auto is_bad = [](const NonFinite& one) { return one.any(); };
    const int64_t bad_count = std::count_if(found.begin(), found.end(), is_bad);
    if (bad_count == 0) return std::nullopt;

    const size_t first = std::find_if(found.begin(), found.end(), is_bad) - found.begin();
    const std::string& name = tensors[first].name;
    std::string message = fmt::format("{} inside it holds {}",
                                      name.empty() ? "a tensor" : "the tensor " + quote(name),
                                      describe_non_finite(inner.entries()[first], found[first]));
    if (bad_count > 1) {
      message += fmt::format("; {} tensors inside it are not finite", format_count(bad_count));
    }
    return message;
  }

  [[nodiscard]] Finding not_looked_at(const Entry& entry) const {
    if (entry.is_tensor) return unreadable_warning(source_, entry);
    return make_finding(
        Code::unreadable,
        {.key = entry.key,
         .message =
             "it holds floats in a form that is not understood, so those were not looked at"});
  }

  Source& source_;
  const StateDict& state_dict_;
  Runtime runtime_;
  RecordReader reader_;
};

/// Replicas are included, since each rank may have saved an object of its own under one key.
std::vector<ChunkRef> chunks_that_may_hold_floats(const Source& source,
                                                  std::span<const Entry* const> entries) {
  std::vector<ChunkRef> chunks;
  for (const Entry* entry : entries) {
    const bool is_float_tensor = entry->is_tensor && is_floating(entry->dtype);
    for_each_copy(*entry, [&](ChunkRef chunk) {
      if (chunk.box().empty()) return;
      if (is_float_tensor || source.hides_floats(chunk.chunk().record)) chunks.push_back(chunk);
    });
  }
  return chunks;
}

/// For the entry at each position, its first error, or else its first warning.
using FindingByEntry = std::map<size_t, Finding>;

void keep_gravest(FindingByEntry& kept, size_t entry, const Finding& finding) {
  const auto [known, is_new] = kept.try_emplace(entry, finding);
  if (!is_new && known->second.severity == Severity::warning &&
      finding.severity != Severity::warning) {
    known->second = finding;
  }
}

/// Collective. Gives the leader at most one finding for each of `entries`: `non-finite`, damage, or
/// `unreadable` where some floats could not be looked at. Requires a scan of the source, and
/// read_storage_layouts().
void check_finite_within(Source& source, std::span<const Entry* const> entries,
                         Findings& findings) {
  const StateDict& state_dict = source.state_dict();
  const std::vector<ChunkRef> chunks = chunks_that_may_hold_floats(source, entries);
  if (chunks.empty()) return;
  std::vector<int64_t> task_bytes;
  task_bytes.reserve(chunks.size());
  for (const ChunkRef chunk : chunks) task_bytes.push_back(state_dict.stored_bytes(chunk.chunk()));
  const TaskRange mine = share_of(task_bytes, *source.runtime().team);

  ProgressMeter progress(source.runtime(), mine.bytes);
  InnerChecker checker(source);
  FindingByEntry found;
  for (size_t task = mine.begin; task < mine.end; ++task) {
    if (const std::optional<Finding> finding = checker.check(chunks[task])) {
      keep_gravest(found, state_dict.position_of(*chunks[task].entry), *finding);
    }
    progress.advance(task_bytes[task]);
  }

  FindingByEntry of_team;
  gather(*source.runtime().team, std::move(found), [&](const FindingByEntry& of_member) {
    for (const auto& [entry, finding] : of_member) keep_gravest(of_team, entry, finding);
  });
  for (auto& [entry, finding] : of_team) findings.add(std::move(finding));
}

Finding non_finite_finding(const StateDict& state_dict, const Entry& entry,
                           const NonFinite& found) {
  const Box element{position_in(whole_box(entry.shape), found.first), Shape(entry.shape.size(), 1)};
  Finding finding =
      make_finding(Code::non_finite, {.key = entry.key,
                                      .message = "it holds " + describe_non_finite(entry, found),
                                      .region = element});
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    const Chunk& chunk = entry.chunks()[i];
    if (!entry.boxes()[i].empty() && contains(entry.boxes()[i], element) &&
        state_dict.computed(chunk.record) == nullptr) {
      finding.file = state_dict.file_of(chunk).name;
    }
  }
  if (found.is_in_values) return finding;
  finding.message += "; that may all be the padding between its parameters";
  return as_warning(std::move(finding));
}

bool is_composite(const Source& source, const Entry& entry) {
  return !entry.is_tensor || source.storage_layout_of(entry).is_foreign();
}

/// One pass over the plain tensors of floats, which the team shares.
class ValuePass {
 public:
  explicit ValuePass(Source& source) : source_(source) {}

  void read_own_share(const std::set<const Entry*>& skipped) {
    read_storage_layouts(source_, skipped);
    for (const Entry& entry : source_.state_dict().entries()) {
      if (!skipped.contains(&entry) && !is_composite(source_, entry) && is_floating(entry.dtype)) {
        items_.push_back({.entry = &entry});
      }
    }
    own_share_ = count_non_finite(source_, items_, &zeros_.emplace(source_, items_));
  }

  /// Collective. Requires that every member has read its share.
  ValueCounts pool() && {
    ValueCounts counts{.zeros = std::move(zeros_.value()).pool()};
    gather(*source_.runtime().team, std::move(own_share_),
           [&](const std::vector<NonFinite>& share) {
             for (size_t i = 0; i < share.size(); ++i) {
               if (share[i].any()) counts.non_finite[items_[i].entry].merge(share[i]);
             }
           });
    return counts;
  }

 private:
  Source& source_;
  std::vector<WalkItem> items_;
  std::optional<ZeroWatcher> zeros_;
  std::vector<NonFinite> own_share_;
};

}  // namespace

std::optional<ValueCounts> count_before_scan(Source& source,
                                             const std::set<const Entry*>& skipped) {
  ValuePass pass(source);
  bool failed = false;
  try {
    pass.read_own_share(skipped);
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    // The scan reports all damage, and not only the first. Any other refusal will come again.
    failed = true;
  }
  Team& team = *source.runtime().team;
  gather(team, failed, [&](bool member_failed) { failed = failed || member_failed; });
  if (!broadcast(team, failed)) return std::move(pass).pool();
  source.start_over();
  return std::nullopt;
}

std::vector<MatrixZeros> check_finite(Source& source, const std::set<const Entry*>& skipped,
                                      std::optional<ValueCounts> counted, Findings& findings) {
  const StateDict& state_dict = source.state_dict();
  if (!counted) {
    ValuePass pass(source);
    pass.read_own_share(skipped);
    counted = std::move(pass).pool();
  }
  for (const auto& [entry, found] : counted->non_finite) {
    if (!skipped.contains(entry)) findings.add(non_finite_finding(state_dict, *entry, found));
  }
  std::vector<const Entry*> composites;
  for (const Entry& entry : state_dict.entries()) {
    if (!skipped.contains(&entry) && is_composite(source, entry)) composites.push_back(&entry);
  }
  check_finite_within(source, composites, findings);
  std::erase_if(counted->zeros,
                [&](const MatrixZeros& one) { return skipped.contains(one.entry); });
  return std::move(counted->zeros);
}

}  // namespace shardkit
