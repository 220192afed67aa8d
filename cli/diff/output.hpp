/// Printing the result of `diff`, as text or JSON.
#pragma once

#include <optional>

#include "cli/console.hpp"
#include "shardkit/compare.hpp"

namespace shardkit::cli {

/// What decides how the differences are shown.
struct DiffView {
  bool has_digests = false;  ///< Whether a side is saved digests.
  /// The number of differences to show. If it is set, they have been sorted by rank_by_change().
  std::optional<size_t> top;

  /// What was compared, in the order of the comparison.
  [[nodiscard]] std::vector<std::string> compared_in(const DiffReport& report) const {
    std::vector<std::string> levels;
    if (report.compared_layouts) levels.emplace_back("layout");
    if (report.compared_values) levels.emplace_back(has_digests ? "digest" : "value");
    return levels;
  }

  [[nodiscard]] std::span<const Difference> shown_of(const DiffReport& report) const {
    const size_t count = report.differences.size();
    return std::span(report.differences).first(std::min(count, top.value_or(count)));
  }
};

void print_diff_json(Console& console, const DiffReport& report, const DiffView& view);
void print_diff_text(Console& console, const DiffReport& report, const DiffView& view);

}  // namespace shardkit::cli
