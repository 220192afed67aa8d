#include "cli/inspect/overview.hpp"

#include <algorithm>

#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

/// Past this many groups the totals are given by dtype alone, since keys with no common top level
/// would each make a group.
constexpr size_t kMostGroups = 12;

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

/// A flattened optimizer repeats each setting, and the step, under the name of every parameter. For
/// such a key this gives a pattern like "param_groups.*.lr".
std::optional<std::string> setting_pattern(const std::string& key) {
  const std::string_view section = key.ends_with(".step") ? ".state." : "param_groups.";
  const size_t found = key.find(section);
  if (found == std::string::npos) return std::nullopt;
  const size_t name = found + section.size();
  const size_t setting = key.rfind('.');
  if (setting <= name || is_digit(key[name])) return std::nullopt;
  return key.substr(0, name) + "*" + key.substr(setting);
}

/// A tensor subclass may store something other than the dtype that it presents, so its class is
/// named too.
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

}  // namespace

void Overview::Totals::add(const EntryDetails& entry) {
  ++tensors;
  chunks += entry.chunk_count;
  bytes += entry.bytes;
}

void Overview::count(const EntryDetails& entry) {
  if (entry.is_tensor) {
    all_.add(entry);
  } else {
    ++objects_;
  }
}

Overview::Totals& Overview::group_of(const EntryDetails& tensor) {
  const std::string_view top = std::string_view(tensor.key).substr(0, tensor.key.find('.'));
  for (auto& [group, totals] : by_top_level_) {
    if (group.second == tensor.dtype && group.first == top) return totals;
  }
  return by_top_level_[{std::string(top), tensor.dtype}];
}

uint32_t Overview::cells_of(const EntryDetails& tensor) {
  const auto kind = std::tie(tensor.dtype, tensor.shape, tensor.sharding, tensor.subclass);
  const auto known = cells_.find(kind);
  if (known != cells_.end()) return known->second;
  return cells_[kind] = tensors_.number_of(
             {describe_dtype(tensor), format_shape(tensor.shape), tensor.sharding});
}

void Overview::add(const EntryDetails& entry) {
  count(entry);
  if (entry.is_tensor) {
    by_dtype_[entry.dtype].add(entry);
    if (by_top_level_.size() <= kMostGroups) group_of(entry).add(entry);
  }
  if (entry.is_tensor && !entry.preview) {
    tensors_.add(entry.key, cells_of(entry));
  } else {
    values_.push_back({entry.key, describe_value(entry), entry.preview.has_value()});
  }
}

void Overview::print_head(Console& console, const Inspection& inspection) const {
  int64_t file_bytes = 0;
  for (const FileUse& file : inspection.files) file_bytes += file.bytes.value_or(0);

  const auto row = [&](std::string_view label, const std::string& text) {
    console.line(console.paint(Style::dim, fmt::format("{:<8}", label)) + text);
  };
  console.line(console.paint(Style::bold, printable(info_.path)));
  row("format",
      info_.format + (info_.likely_writer ? ", likely written by " + *info_.likely_writer : ""));
  if (info_.likely_family) row("model", "the keys fit " + *info_.likely_family + "; see --model");
  row("ranks", describe_balance(info_.world_size, inspection.ranks));
  if (info_.has_data) {
    row("files", fmt::format("{} of data, {}{}", format_count(std::ssize(inspection.files)),
                             format_bytes(file_bytes), info_.is_compressed ? ", zstd" : ""));
  }
  row("keys",
      fmt::format("{} of {} in {}, {}", count_of(all_.tensors, "tensor"), format_bytes(all_.bytes),
                  count_of(all_.chunks, "chunk"), count_of(objects_, "object")));
}

void Overview::print_groups(Console& console) const {
  Groups groups = by_top_level_;
  if (groups.size() > kMostGroups) {
    groups.clear();
    for (const auto& [dtype, totals] : by_dtype_) groups[{"(all)", dtype}] = totals;
  }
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

/// Prints the objects and scalars. The keys of one setting_pattern() share a line if there are
/// several, and all have one value.
void Overview::print_values(Console& console) const {
  FoldingTable table({{"key"}, {"value"}});
  std::map<std::string, std::vector<const Value*>> by_pattern;
  for (const Value& value : values_) {
    if (const auto pattern = console.verbose ? std::nullopt : setting_pattern(value.key)) {
      by_pattern[*pattern].push_back(&value);
    } else {
      table.add(value.key, {value.text});
    }
  }
  for (const auto& [pattern, members] : by_pattern) {
    const Value& first = *members[0];
    const auto agrees = [&](const Value* value) {
      return value->is_known && value->text == first.text;
    };
    if (members.size() > 1 && std::ranges::all_of(members, agrees)) {
      table.add(pattern, {first.text});
      continue;
    }
    for (const Value* value : members) table.add(value->key, {value->text});
  }
  table.print(console);
}

void Overview::print_keys(Console& console) {
  print_groups(console);
  tensors_.print(console);
  print_values(console);
}

}  // namespace shardkit::cli
