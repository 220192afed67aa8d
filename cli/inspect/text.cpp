#include "lib/base/text.hpp"
#include "cli/inspect/folding_table.hpp"
#include "cli/inspect/inspection.hpp"
#include "cli/table.hpp"
#include "lib/base/keys.hpp"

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

void print_views(Console& console, const Inspection& inspection, const InspectViews& views) {
  if (views.files) print_files(console, inspection);
  if (views.chunks) print_chunks(console, inspection);
  if (views.map) print_maps(console, inspection);
  print_summaries(console, inspection);
}

}  // namespace shardkit::cli
