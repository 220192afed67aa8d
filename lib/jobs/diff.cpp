#include "shardkit/diff.hpp"

#include "lib/compare/comparison.hpp"

namespace shardkit {

DiffReport diff(const StateDict& a, const StateDict& b, const CompareOptions& options,
                const Resources& resources) {
  return run_comparison(a, b, options, Runtime{resources});
}

std::vector<Difference> compare(const StateDict& a, const StateDict& b,
                                const CompareOptions& options, const Resources& resources) {
  const DiffReport report = run_comparison(a, b, options, Runtime{resources});
  return {report.differences.begin(), report.differences.end()};
}

}  // namespace shardkit
