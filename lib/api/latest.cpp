#include "shardkit/latest.hpp"

#include <algorithm>
#include "lib/verdict/run_judge.hpp"

#include "lib/verdict/step_choice.hpp"

namespace shardkit {
namespace {

std::vector<std::string> names_of_others(const RunListing& listing) {
  std::vector<std::string> names;
  for (const RunSeries& series : listing.others) {
    for (const RunEntry& entry : series) names.push_back(entry.name);
  }
  for (const RunEntry& copy : listing.kept_copies) {
    if (std::ranges::count(names, copy.name) == 0) names.push_back(copy.name);
  }
  return names;
}

}  // namespace

LatestReport find_latest(const std::string& run_folder, const RunOptions& options,
                         const Resources& resources,
                         const std::function<void(const PassedOver&)>& on_pass_over) {
  const Runtime runtime{resources};
  RunJudge judge(run_folder, options, runtime);
  const RunListing listing = judge.list();
  LatestReport report =
      choose_step(judge, listing, options.level.value_or(ValidationLevel::deep), on_pass_over);
  report.others = names_of_others(listing);
  std::erase(report.others, name_of(report.path.value_or("")));
  return report;
}

RunReport list_steps(const std::string& run_folder, const RunOptions& options,
                     const Resources& resources) {
  const Runtime runtime{resources};
  RunJudge judge(run_folder, options, runtime);
  const RunListing listing = judge.list();
  RunReport report{.others = names_of_others(listing)};
  for (size_t position = 0; position < listing.steps.size(); ++position) {
    try {
      const ValidationLevel level = options.level.value_or(ValidationLevel::headers);
      report.steps.push_back(judge.judge(listing.steps, position, level).summary);
    } catch (const IoError& error) {
      runtime.check_cancelled();
      report.steps.push_back({.path = judge.folder().path_of(listing.steps[position].name),
                              .verdict = Verdict::unknown,
                              .finding = make_finding(Code::unread, {.message = error.what()})});
    }
  }
  return report;
}

}  // namespace shardkit
