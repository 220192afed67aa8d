#include "shardkit/diff.hpp"

#include "lib/compare/comparison.hpp"
#include "lib/jobs/previews.hpp"

namespace shardkit {
namespace {

/// "500 -> 1000" says more of a step or a learning rate than a count of elements does.
void show_small_values(const Checkpoint& a, const Checkpoint& b, const Runtime& runtime,
                       DiffReport& report) {
  constexpr size_t kMostBytes = 40;
  std::vector<Difference*> changed;
  std::vector<const Entry*> in_a;
  std::vector<const Entry*> in_b;
  for (Difference& difference : report.differences) {
    if (difference.kind != DifferenceKind::values) continue;
    changed.push_back(&difference);
    in_a.push_back(&a.entry(difference.key));
    in_b.push_back(&b.entry(difference.key));
  }
  const std::vector<std::optional<std::string>> before =
      preview_values(a, in_a, kMostBytes, runtime);
  const std::vector<std::optional<std::string>> after =
      preview_values(b, in_b, kMostBytes, runtime);
  for (size_t i = 0; i < changed.size(); ++i) {
    if (before[i] && after[i] && before[i] != after[i])
      changed[i]->message = *before[i] + " -> " + *after[i];
  }
}

}  // namespace

DiffReport diff(const Checkpoint& a, const Checkpoint& b, const CompareOptions& options,
                const Resources& resources) {
  const Runtime runtime{resources};
  DiffReport report = run_comparison(a, b, options, runtime);
  show_small_values(a, b, runtime, report);
  return report;
}

std::vector<Difference> compare(const Checkpoint& a, const Checkpoint& b,
                                const CompareOptions& options, const Resources& resources) {
  const DiffReport report = run_comparison(a, b, options, Runtime{resources});
  return {report.differences.begin(), report.differences.end()};
}

}  // namespace shardkit
