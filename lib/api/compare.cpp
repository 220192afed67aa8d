#include "shardkit/compare.hpp"

#include "lib/verdict/step_comparison.hpp"

namespace shardkit {

std::shared_ptr<const SavedDigests> open_digests(const std::string& path,
                                                 const OpenOptions& options) {
  return read_saved_digests(path, options);
}

DiffReport compare(const Compared& a, const Compared& b, const CompareOptions& options,
                   const Resources& resources) {
  const Runtime runtime{resources};
  const ComparedStep first(a);
  const ComparedStep second(b);
  if (options.values && options.metadata_only) {
    throw_cannot_run("--values and --metadata-only exclude each other");
  }
  const bool has_digests = first.saved() != nullptr || second.saved() != nullptr;
  if (has_digests && options.tolerance) {
    throw_cannot_run(
        "saved digests show only whether values are equal to the bit, so --atol and "
        "--rtol cannot apply");
  }
  if (has_digests && (options.metadata_only || first.is_plan() || second.is_plan())) {
    throw_cannot_run("saved digests hold no layout, so they cannot be compared {}",
                     options.metadata_only ? "under --metadata-only" : "with a plan");
  }

  const bool compares_layouts = !options.values && !has_digests;
  if (compares_layouts) {
    DiffReport report = compare_steps(first, second, options, runtime);
    report.compared_layouts = true;
    if (!report.empty() || options.metadata_only || first.is_plan() || second.is_plan()) {
      return report;
    }
  }
  CompareOptions of_values = options;
  of_values.values = true;
  DiffReport report = compare_steps(first, second, of_values, runtime);
  report.compared_layouts = compares_layouts;
  report.compared_values = true;
  return report;
}

}  // namespace shardkit
