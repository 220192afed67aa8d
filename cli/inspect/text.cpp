#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "cli/inspect/inspection.hpp"
#include "cli/table.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/layout/mesh.hpp"
#include "lib/model/sharding.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {
namespace {

std::string describe_balance(const Checkpoint& checkpoint) {
  const std::vector<RankLoad> loads = loads_by_rank(checkpoint.entries, ranks_of(checkpoint));
  const auto [least, most] =
      std::minmax_element(loads.begin(), loads.end(),
                          [](const RankLoad& a, const RankLoad& b) { return a.bytes < b.bytes; });
  std::string count = checkpoint.world_size ? format_count(*checkpoint.world_size) : "unknown";
  if (loads.size() == 1 || most->bytes == 0) return count;
  double total = 0;
  for (const RankLoad& load : loads) total += static_cast<double>(load.bytes);
  if (format_bytes(least->bytes) == format_bytes(most->bytes)) {
    return fmt::format("{}, with {} each", count, format_bytes(most->bytes));
  }
  return fmt::format("{}, with {} to {} each; the largest is {:.2f}x the mean", count,
                     format_bytes(least->bytes), format_bytes(most->bytes),
                     static_cast<double>(most->bytes) * static_cast<double>(loads.size()) / total);
}

void print_overview(Console& console, const Inspection& inspection) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  int64_t tensors = 0;
  int64_t chunks = 0;
  int64_t bytes = 0;
  for (const Entry& entry : checkpoint.entries) {
    tensors += entry.is_tensor ? 1 : 0;
    chunks += entry.is_tensor ? std::ssize(entry.chunks) : 0;
    bytes += entry.tensor_bytes();
  }
  const std::vector<FileUse> files = inspection.file_uses();
  int64_t file_bytes = 0;
  for (const FileUse& file : files) file_bytes += file.bytes.value_or(0);
  const bool compressed =
      std::any_of(checkpoint.records.begin(), checkpoint.records.end(),
                  [](const Record& record) { return record.codec == Codec::zstd; });

  const auto row = [&](std::string_view label, const std::string& text) {
    console.line(console.paint(Style::dim, fmt::format("{:<8}", label)) + text);
  };
  console.line(console.paint(Style::bold, printable(checkpoint.path)));
  row("format", checkpoint.format + (checkpoint.likely_writer == "unknown"
                                         ? ""
                                         : ", likely written by " + checkpoint.likely_writer));
  row("ranks", describe_balance(checkpoint));
  if (checkpoint.has_data) {
    row("files", fmt::format("{} of data, {}{}", format_count(std::ssize(files)),
                             format_bytes(file_bytes), compressed ? ", zstd" : ""));
  }
  row("keys", fmt::format("{} of {} in {}, {}", count_of(tensors, "tensor"), format_bytes(bytes),
                          count_of(chunks, "chunk"),
                          count_of(std::ssize(checkpoint.entries) - tensors, "object")));
}

void print_groups(Console& console, const Checkpoint& checkpoint) {
  constexpr size_t kMostGroups = 12;
  struct Totals {
    int64_t tensors = 0;
    int64_t bytes = 0;
  };
  std::map<std::pair<std::string, DType>, Totals> groups;
  // Keys with no common top level would each make a group.
  for (const bool by_name : {true, false}) {
    groups.clear();
    for (const Entry& entry : checkpoint.entries) {
      if (!entry.is_tensor) continue;
      Totals& totals =
          groups[{by_name ? entry.key.substr(0, entry.key.find('.')) : "(all)", entry.dtype}];
      ++totals.tensors;
      totals.bytes += entry.tensor_bytes();
    }
    if (groups.size() <= kMostGroups) break;
  }
  Table table({"group", "dtype", "tensors ", "parameters ", "bytes "});
  for (const auto& [group, totals] : groups) {
    table.add({printable(group.first), std::string(dtype_name(group.second)),
               format_count(totals.tensors),
               format_count(totals.bytes / element_bytes(group.second)),
               format_bytes(totals.bytes)});
  }
  if (!groups.empty()) console.line();
  table.print(console);
}

/// Rows with equal cells whose keys differ only in their numbers become one.
class FoldingTable {
 public:
  explicit FoldingTable(std::vector<std::string> headings) : headings_(std::move(headings)) {}

  void add(const std::string& key, std::vector<std::string> cells) {
    if (!added_.insert(key).second) return;
    keys_.push_back({key, join(cells, "\n")});
    cells_.push_back(std::move(cells));
  }

  void print(Console& console) const {
    Table table(headings_);
    for (const FoldedKeys& folded : fold_keys(keys_)) {
      std::vector<std::string> row = cells_[folded.members[0]];
      row.insert(row.begin(), folded.pattern);
      table.add(std::move(row));
    }
    if (!keys_.empty()) console.line();
    table.print(console);
  }

 private:
  std::vector<std::string> headings_;
  std::set<std::string> added_;
  std::vector<LabelledKey> keys_;
  std::vector<std::vector<std::string>> cells_;
};

/// "param_groups.*.lr" for a key of a flattened optimizer, which repeats each setting, and the
/// step, under the name of every parameter.
std::optional<std::string> setting_pattern(const std::string& key) {
  const std::string_view section = key.ends_with(".step") ? ".state." : "param_groups.";
  const size_t found = key.find(section);
  if (found == std::string::npos) return std::nullopt;
  const size_t name = found + section.size();
  const size_t setting = key.rfind('.');
  if (setting <= name || is_digit(key[name])) return std::nullopt;
  return key.substr(0, name) + "*" + key.substr(setting);
}

/// By entry: the pattern that stands for it, where all the keys of that pattern have one value.
std::vector<std::optional<std::string>> shared_settings(const Inspection& inspection) {
  std::vector<std::optional<std::string>> patterns(inspection.checkpoint.entries.size());
  std::map<std::string, std::vector<size_t>> by_pattern;
  for (size_t i = 0; i < inspection.values.size(); ++i) {
    if (const auto pattern = setting_pattern(inspection.checkpoint.entries[i].key)) {
      by_pattern[*pattern].push_back(i);
    }
  }
  for (const auto& [pattern, members] : by_pattern) {
    const std::optional<std::string>& first = inspection.values[members[0]];
    const auto agrees = [&](size_t i) { return inspection.values[i] == first; };
    if (members.size() < 2 || !std::all_of(members.begin(), members.end(), agrees)) continue;
    for (const size_t i : members) patterns[i] = pattern;
  }
  return patterns;
}

void print_keys(Console& console, const Inspection& inspection) {
  FoldingTable tensors({"tensor", "dtype", "shape", "sharding"});
  FoldingTable values({"key", "value"});
  const std::vector<std::optional<std::string>> patterns = shared_settings(inspection);
  for (size_t i = 0; i < inspection.checkpoint.entries.size(); ++i) {
    const Entry& entry = inspection.checkpoint.entries[i];
    const std::optional<std::string> value =
        inspection.values.empty() ? std::nullopt : inspection.values[i];
    if (value) {
      values.add(
          patterns[i] && !console.verbose ? *patterns[i] : entry.key,
          {entry.is_tensor ? fmt::format("{} ({})", *value, dtype_name(entry.dtype)) : *value});
    } else if (entry.is_tensor) {
      tensors.add(entry.key, {std::string(dtype_name(entry.dtype)), format_shape(entry.shape),
                              entry.unusable ? "damaged" : describe_sharding(entry)});
    } else {
      const int64_t bytes =
          entry.chunks.empty() ? 0 : inspection.checkpoint.stored_bytes(entry.chunks[0]);
      values.add(entry.key, {bytes > 0 ? fmt::format("<an object of {}>", format_bytes(bytes))
                                       : "<an object>"});
    }
  }
  tensors.print(console);
  values.print(console);
}

void print_summaries(Console& console, const Inspection& inspection) {
  FoldingTable statistics({"tensor", "min ", "max ", "mean ", "std ", "NaN ", "Inf ", "zeros "});
  FoldingTable digests({"tensor", "sha256"});
  for (size_t i = 0; i < inspection.summaries.size(); ++i) {
    const std::string& key = inspection.checkpoint.entries[i].key;
    if (const auto& sha256 = inspection.summaries[i].sha256) digests.add(key, {*sha256});
    if (const auto& found = inspection.summaries[i].statistics) {
      const auto number = [&](double value) {
        return found->finite == 0 || std::isnan(value) ? "-" : fmt::format("{:.4g}", value);
      };
      statistics.add(key, {number(found->min), number(found->max), number(found->mean),
                           number(found->standard_deviation()), format_count(found->nans),
                           format_count(found->infinities), format_count(found->zeros)});
    }
  }
  statistics.print(console);
  digests.print(console);
}

void print_chunks(Console& console, const Inspection& inspection) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  Table table({"key", "box", "rank ", "file", "offset ", "bytes "});
  for (const size_t position : inspection.natural_order()) {
    for_each_copy(checkpoint.entries[position], [&](ChunkRef chunk) {
      const Record* record = inspection.record_of(chunk.chunk());
      const bool placed = record != nullptr && !checkpoint.files[record->file].synthetic;
      table.add({printable(chunk.entry->key),
                 (chunk.entry->is_tensor ? to_string(chunk.box()) : "object") +
                     (chunk.is_replica() ? " (replica)" : ""),
                 std::to_string(chunk.chunk().rank),
                 record != nullptr ? printable(checkpoint.files[record->file].name) : "-",
                 placed ? std::to_string(record->stored.offset) : "-",
                 record != nullptr ? std::to_string(record->stored.length) : "-"});
    });
  }
  console.line();
  table.print(console);
}

void print_files(Console& console, const Inspection& inspection) {
  Table table({"file", "size ", "chunks "});
  for (const FileUse& file : inspection.file_uses()) {
    table.add({printable(file.name), file.bytes ? format_bytes(*file.bytes) : "missing",
               format_count(file.chunks)});
  }
  console.line();
  table.print(console);
}

}  // namespace

void print_inspection(Console& console, const Inspection& inspection) {
  print_overview(console, inspection);
  if (!inspection.chunks && !inspection.files && !inspection.map && inspection.summaries.empty()) {
    print_groups(console, inspection.checkpoint);
    print_keys(console, inspection);
  }
  if (inspection.files) print_files(console, inspection);
  if (inspection.chunks) print_chunks(console, inspection);
  if (inspection.map) print_maps(console, inspection.checkpoint);
  print_summaries(console, inspection);
}

}  // namespace shardkit::cli
