#include "lib/verdict/comparison_side.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {

void ComparisonResult::warn_of_missing(std::string message) {
  warnings.add(as_warning(make_finding(Code::missing_part, {.message = std::move(message)})));
}

void ComparisonResult::warn_of_further_ranks(std::span<const std::string> files) {
  if (files.empty()) return;
  warn_of_missing("these files are not compared, since the other job has no such ranks: " +
                  summarize_names(files));
}

void ComparisonResult::add_uncovered(const ComparisonSide& side,
                                     std::span<const std::string> names) {
  if (names.empty()) return;
  std::string clause =
      fmt::format("{} has no digests of {}", side.step.label(), summarize_names(names));
  if (std::ranges::count(unproven, clause) == 0) unproven.push_back(std::move(clause));
}

}  // namespace shardkit
