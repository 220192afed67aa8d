#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "cli/inspect/inspection.hpp"
#include "cli/table.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {
namespace {

std::string describe_balance(std::optional<int> world_size, const std::vector<RankLoad>& loads) {
  const auto [least, most] =
      std::minmax_element(loads.begin(), loads.end(),
                          [](const RankLoad& a, const RankLoad& b) { return a.bytes < b.bytes; });
  std::string count = world_size ? format_count(*world_size) : "unknown";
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

void print_overview(Console& console, const CheckpointInfo& info, const Inspection& inspection) {
  int64_t tensors = 0;
  int64_t chunks = 0;
  int64_t bytes = 0;
  for (const EntryDetails& entry : inspection.entries) {
    if (!entry.is_tensor) continue;
    ++tensors;
    chunks += entry.chunk_count;
    bytes += entry.bytes;
  }
  int64_t file_bytes = 0;
  for (const FileUse& file : inspection.files) file_bytes += file.bytes.value_or(0);

  const auto row = [&](std::string_view label, const std::string& text) {
    console.line(console.paint(Style::dim, fmt::format("{:<8}", label)) + text);
  };
  console.line(console.paint(Style::bold, printable(info.path)));
  row("format",
      info.format + (info.likely_writer ? ", likely written by " + *info.likely_writer : ""));
  if (info.likely_family) row("model", "the keys fit " + *info.likely_family + "; see --model");
  row("ranks", describe_balance(info.world_size, inspection.ranks));
  if (info.has_data) {
    row("files", fmt::format("{} of data, {}{}", format_count(std::ssize(inspection.files)),
                             format_bytes(file_bytes), info.is_compressed ? ", zstd" : ""));
  }
  row("keys", fmt::format("{} of {} in {}, {}", count_of(tensors, "tensor"), format_bytes(bytes),
                          count_of(chunks, "chunk"), count_of(info.key_count - tensors, "object")));
}

struct GroupTotals {
  int64_t tensors = 0;
  int64_t bytes = 0;
};

using Groups = std::map<std::pair<std::string, DType>, GroupTotals>;

/// The tensors by the top level of their keys and their dtype, or by their dtype alone.
Groups group_tensors(const Inspection& inspection, bool by_top_level) {
  Groups groups;
  for (const EntryDetails& entry : inspection.entries) {
    if (!entry.is_tensor) continue;
    GroupTotals& totals =
        groups[{by_top_level ? entry.key.substr(0, entry.key.find('.')) : "(all)", entry.dtype}];
    ++totals.tensors;
    totals.bytes += entry.bytes;
  }
  return groups;
}

void print_groups(Console& console, const Inspection& inspection) {
  constexpr size_t kMostGroups = 12;
  Groups groups = group_tensors(inspection, /*by_top_level=*/true);
  // Keys with no common top level would each make a group.
  if (groups.size() > kMostGroups) groups = group_tensors(inspection, /*by_top_level=*/false);
  Table table({{"group"},
               {"dtype"},
               {"tensors", Align::right},
               {"parameters", Align::right},
               {"bytes", Align::right}});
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
  explicit FoldingTable(std::vector<Column> columns) : columns_(std::move(columns)) {}

  void add(const std::string& key, std::vector<std::string> cells) {
    keys_.push_back({key, join(cells, "\n")});
    cells_.push_back(std::move(cells));
  }

  void print(Console& console) const {
    Table table(columns_);
    for (const FoldedKeys& folded : fold_keys(keys_)) {
      std::vector<std::string> row = cells_[folded.members[0]];
      row.insert(row.begin(), folded.pattern);
      table.add(std::move(row));
    }
    if (!keys_.empty()) console.line();
    table.print(console);
  }

 private:
  std::vector<Column> columns_;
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
std::vector<std::optional<std::string>> shared_settings(const std::vector<EntryDetails>& entries) {
  std::vector<std::optional<std::string>> patterns(entries.size());
  std::map<std::string, std::vector<size_t>> by_pattern;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (const auto pattern = setting_pattern(entries[i].key)) by_pattern[*pattern].push_back(i);
  }
  for (const auto& [pattern, members] : by_pattern) {
    const std::optional<std::string>& first = entries[members[0]].preview;
    const auto agrees = [&](size_t i) { return entries[i].preview == first; };
    if (!first || members.size() < 2 || !std::all_of(members.begin(), members.end(), agrees)) {
      continue;
    }
    for (const size_t i : members) patterns[i] = pattern;
  }
  return patterns;
}

/// A subclass only presents itself as having its dtype, so it is named too.
std::string describe_dtype(const EntryDetails& entry) {
  const std::string dtype(dtype_name(entry.dtype));
  return entry.subclass ? fmt::format("{} as {}", printable(*entry.subclass), dtype) : dtype;
}

std::string describe_value(const EntryDetails& entry) {
  if (!entry.preview) {
    return entry.bytes > 0 ? fmt::format("<an object of {}>", format_bytes(entry.bytes))
                           : "<an object>";
  }
  return entry.is_tensor ? fmt::format("{} ({})", *entry.preview, describe_dtype(entry))
                         : *entry.preview;
}

void print_keys(Console& console, const Inspection& inspection) {
  FoldingTable tensors({{"tensor"}, {"dtype"}, {"shape"}, {"sharding"}});
  FoldingTable values({{"key"}, {"value"}});
  const std::vector<std::optional<std::string>> patterns = shared_settings(inspection.entries);
  std::set<std::string> listed_patterns;
  for (size_t i = 0; i < inspection.entries.size(); ++i) {
    const EntryDetails& entry = inspection.entries[i];
    if (entry.is_tensor && !entry.preview) {
      tensors.add(entry.key, {describe_dtype(entry), format_shape(entry.shape), entry.sharding});
    } else if (!patterns[i] || console.verbose) {
      values.add(entry.key, {describe_value(entry)});
    } else if (!listed_patterns.contains(*patterns[i])) {
      listed_patterns.insert(*patterns[i]);
      values.add(*patterns[i], {describe_value(entry)});
    }
  }
  tensors.print(console);
  values.print(console);
}

void print_summaries(Console& console, const Inspection& inspection) {
  FoldingTable statistics({{"tensor"},
                           {"min", Align::right},
                           {"max", Align::right},
                           {"mean", Align::right},
                           {"std", Align::right},
                           {"L2", Align::right},
                           {"NaN", Align::right},
                           {"Inf", Align::right},
                           {"zeros", Align::right}});
  FoldingTable digests({{"tensor"}, {"sha256"}});
  const auto number = [](std::optional<double> value) {
    return value ? fmt::format("{:.4g}", *value) : "-";
  };
  for (const EntryDetails& entry : inspection.entries) {
    if (entry.sha256) digests.add(entry.key, {*entry.sha256});
    if (!entry.statistics) continue;
    const Statistics& found = *entry.statistics;
    statistics.add(entry.key,
                   {number(found.min), number(found.max), number(found.mean),
                    number(found.standard_deviation), number(found.l2), format_count(found.nans),
                    format_count(found.infinities), format_count(found.zeros)});
  }
  statistics.print(console);
  digests.print(console);
}

void print_chunks(Console& console, const Inspection& inspection) {
  Table table({{"key"},
               {"box"},
               {"rank", Align::right},
               {"file"},
               {"offset", Align::right},
               {"bytes", Align::right}});
  for (const EntryDetails* entry : sorted_entries(inspection)) {
    for (const ChunkInfo& chunk : entry->chunks) {
      const std::string box = entry->is_tensor ? format_box(chunk.box) : "object";
      table.add({printable(entry->key), box + (chunk.is_replica ? " (replica)" : ""),
                 std::to_string(chunk.rank), printable(chunk.file.value_or("-")),
                 chunk.record_offset ? std::to_string(*chunk.record_offset) : "-",
                 chunk.file ? std::to_string(chunk.record_bytes) : "-"});
    }
  }
  console.line();
  table.print(console);
}

void print_files(Console& console, const Inspection& inspection) {
  Table table({{"file"}, {"size", Align::right}, {"chunks", Align::right}});
  for (const FileUse& file : inspection.files) {
    table.add({printable(file.name), file.bytes ? format_bytes(*file.bytes) : "missing",
               format_count(file.chunks)});
  }
  console.line();
  table.print(console);
}

}  // namespace

void print_inspection(Console& console, const CheckpointInfo& info, const Inspection& inspection,
                      const InspectViews& views) {
  print_overview(console, info, inspection);
  if (!views.chunks && !views.files && !views.map && !views.stats && !views.digest) {
    print_groups(console, inspection);
    print_keys(console, inspection);
  }
  if (views.files) print_files(console, inspection);
  if (views.chunks) print_chunks(console, inspection);
  if (views.map) print_maps(console, inspection);
  print_summaries(console, inspection);
}

}  // namespace shardkit::cli
