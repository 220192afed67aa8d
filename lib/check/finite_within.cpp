#include "lib/check/finite_within.hpp"

#include <algorithm>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/check/non_finite.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/stored_forms.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// A checkpoint whose entries are `tensors`, in order, so that the usual walk can read them.
StateDict checkpoint_of_inner_tensors(const Origin& origin, DataFile record,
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
        checkpoint_of_inner_tensors(state_dict_.origin_of(entry), record, floats.tensors);
    // Only a tensor that is past the limits gives that checkpoint a finding.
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
    learn_forms(source);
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

/// Replicas are among them, since each rank may have saved an object of its own under one key.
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

/// By the position of an entry: its first error, or else its first warning.
using FindingByEntry = std::map<size_t, Finding>;

void keep_gravest(FindingByEntry& kept, size_t entry, const Finding& finding) {
  const auto [known, is_new] = kept.try_emplace(entry, finding);
  if (!is_new && known->second.severity == Severity::warning &&
      finding.severity != Severity::warning) {
    known->second = finding;
  }
}

}  // namespace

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

}  // namespace shardkit
