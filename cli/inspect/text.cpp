#include "cli/inspect/output.hpp"

#include "cli/inspect/folding_table.hpp"
#include "cli/table.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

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
  for (const EntryDetails* entry : sorted_entries(inspection.entries)) {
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

void print_views(Console& console, const Inspection& inspection, const InspectViews& views) {
  if (views.files) print_files(console, inspection);
  if (views.chunks) print_chunks(console, inspection);
  if (views.map) print_maps(console, inspection);
  print_summaries(console, inspection);
}

void print_parts(Console& console, const CheckpointInfo& step) {
  std::vector<LabelledKey> names;
  for (const PartInfo& part : step.parts) {
    // Parts share a line only if they have the same label.
    std::string label = part.format;
    if (part.is_piece) label += ", model-parallel";
    if (part.holds_weights) label += ", shown above";
    names.push_back({part.name, label});
  }
  Table table({{"part"}, {"size", Align::right}, {"format"}});
  for (const FoldedKeys& row : fold_keys(names)) {
    int64_t bytes = 0;
    for (const size_t member : row.members) bytes += step.parts[member].bytes;
    table.add({row.pattern, format_bytes(bytes), names[row.members[0]].label});
  }
  console.line();
  table.print(console);
}

void print_only_parts(Console& console, const CheckpointInfo& step) {
  if (console.json) return print_inspection_json(console, step, {}, {}, {});
  console.line(console.paint(Style::bold, printable(step.path)));
  console.line(fmt::format("a step of {}; name one to see its keys",
                           count_of(std::ssize(step.parts), "part")));
  print_parts(console, step);
}

}  // namespace shardkit::cli
