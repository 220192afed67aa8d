#include "cli/json_output.hpp"

#include <cmath>

#include "lib/base/json.hpp"

namespace shardkit::cli {

Json box_json(const Box& box) { return {{"offsets", box.offsets}, {"sizes", box.sizes}}; }

Json findings_json(std::span<const Finding> findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    Json item = {{"code", finding.code},
                 {"severity", to_string(finding.severity)},
                 {"key", finding.key ? Json(*finding.key) : Json()},
                 {"file", finding.file ? Json(*finding.file) : Json()},
                 {"message", finding.message}};
    if (finding.region) item["region"] = box_json(*finding.region);
    if (finding.bytes) {
      item["bytes"] = {{"offset", finding.bytes->offset}, {"length", finding.bytes->length}};
    }
    if (const std::string_view step = code_of(finding).next_step; !step.empty()) {
      item["next"] = step;
    }
    list.push_back(std::move(item));
  }
  return list;
}

Json number_json(double number) {
  if (std::isfinite(number)) return number;
  if (std::isnan(number)) return "nan";
  return number > 0 ? "inf" : "-inf";
}

void print_json(Console& console, Json document) {
  document["warnings"] = findings_json(console.warnings());
  document["notes"] = findings_json(console.notes());
  constexpr int kIndented = 2;
  constexpr int kOnOneLine = -1;
  console.line(dump_json(document, Console::is_terminal() ? kIndented : kOnOneLine));
}

void print_json_error(Console& console, const std::string& message,
                      std::span<const Finding> findings) {
  Json error = {{"message", message}};
  if (!findings.empty()) error["findings"] = findings_json(findings);
  console.line(dump_json({{"error", std::move(error)}}));
}

}  // namespace shardkit::cli
