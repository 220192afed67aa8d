#include "cli/inspect/inspection.hpp"
#include "cli/json_output.hpp"
#include "cli/table.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

Json parts_json(const StepInfo& step) {
  Json parts = Json::array();
  for (const PartInfo& part : step.parts) {
    parts.push_back({{"name", part.name},
                     {"format", part.format},
                     {"path", part.path},
                     {"bytes", part.bytes},
                     {"main", part.is_main},
                     {"piece", part.is_piece}});
  }
  return parts;
}

void print_parts(Console& console, const StepInfo& step, const std::string& shown_path) {
  std::vector<LabelledKey> names;
  for (const PartInfo& part : step.parts) {
    // Parts share a line only if they have the same label.
    std::string label = part.format;
    if (part.is_piece) label += ", model-parallel";
    if (part.path == shown_path) label += ", shown above";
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

void print_only_parts(Console& console, const StepInfo& step) {
  if (console.json) {
    print_json(console, {{"format", "step"},
                         {"path", step.path},
                         {"writer", "unknown"},
                         {"family", Json()},
                         {"world_size", Json()},
                         {"tensors", Json::array()},
                         {"objects", Json::array()},
                         {"errors", Json::array()},
                         {"parts", parts_json(step)}});
    return;
  }
  console.line(console.paint(Style::bold, printable(step.path)));
  console.line(fmt::format("a step of {}; name one to see its keys",
                           count_of(std::ssize(step.parts), "part")));
  print_parts(console, step, /*shown_path=*/"");
}

}  // namespace shardkit::cli
