#include "cli/inspect/inspection.hpp"
#include "cli/table.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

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
  if (console.json) return print_inspection_json(console, step, {}, {});
  console.line(console.paint(Style::bold, printable(step.path)));
  console.line(fmt::format("a step of {}; name one to see its keys",
                           count_of(std::ssize(step.parts), "part")));
  print_parts(console, step);
}

}  // namespace shardkit::cli
