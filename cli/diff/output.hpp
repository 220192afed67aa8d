#pragma once

#include <optional>

#include "cli/console.hpp"
#include "shardkit/compare.hpp"

namespace shardkit::cli {

struct DiffView {
  bool values = false;
  /// If it is set, the differences have been ranked, and only so many are shown.
  std::optional<size_t> top;

  [[nodiscard]] std::span<const Difference> shown_of(const DiffReport& report) const {
    const size_t count = report.differences.size();
    return std::span(report.differences).first(std::min(count, top.value_or(count)));
  }
};

void print_diff_document(Console& console, const DiffReport& report, const DiffView& view);
void print_diff_text(Console& console, const DiffReport& report, const DiffView& view);

}  // namespace shardkit::cli
