// Fitting the optimizer to the job that is to resume from an output.
#include <algorithm>
#include <set>

#include "formats/megatron/groups.hpp"
#include "formats/megatron/model_space.hpp"
#include "formats/megatron/optimizer.hpp"
#include "formats/megatron/state_views.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"

namespace shardkit::megatron {
namespace {

bool has_experts(const StateDict& stored) {
  return std::ranges::any_of(stored.entries(), [](const Entry& entry) {
    return entry.key.find(".mlp.experts.") != std::string::npos;
  });
}

bool has_state_by_parameter(const StateDict& stored) {
  const std::string prefix = key_of_state(kMasterSlot, "");
  return std::ranges::any_of(stored.entries(),
                             [&](const Entry& entry) { return entry.key.starts_with(prefix); });
}

std::string describe_jobs(const StateDict& stored, Experts experts) {
  std::string any = "Megatron resumes the optimizer at any TP, PP and virtual PP";
  if (!has_experts(stored)) return any;
  return any + (experts == Experts::apart
                    ? ", if EP is above 1 or the experts have a TP of their own; for another job "
                      "give --experts together"
                    : ", if EP is 1 and the experts have the TP of the rest; for another job give "
                      "--experts apart");
}

std::string describe_sizes(const CommonState& common, const StateDict& state_dict) {
  const Parallelism sizes = parallelism_of(find_settings(common, state_dict.origin().folder));
  std::string text =
      fmt::format("TP {}, PP {}, virtual PP {}", sizes.tp, sizes.pp, sizes.virtual_pp);
  if (has_experts(state_dict)) {
    text += fmt::format(", EP {}, expert TP {}", sizes.ep, sizes.expert_tp);
  }
  return text;
}

/// Throws Error if either side does not say enough.
std::optional<std::string> misfit_of(const StateDict& stored, const StateDict& reference) {
  const CommonState saved(stored);
  const CommonState of_job(reference);
  if (experts_of(saved) != experts_of(of_job)) {
    return fmt::format(
        "the job has its experts {0}, and the checkpoint does not; give --experts {0}",
        experts_of(of_job) == Experts::apart ? "apart" : "together");
  }
  const std::vector<std::string>& buckets = stored.origin().replaced_keys;
  if (buckets.empty()) return std::nullopt;
  const std::string sizes = describe_sizes(saved, stored);
  if (const std::string wanted = describe_sizes(of_job, reference); sizes != wanted) {
    return fmt::format("the optimizer is stored in buckets for {}, and the job has {}", sizes,
                       wanted);
  }
  const std::vector<std::string>& wanted = reference.origin().replaced_keys;
  if (wanted.empty() ||
      std::set(buckets.begin(), buckets.end()) == std::set(wanted.begin(), wanted.end())) {
    return std::nullopt;
  }
  return "the optimizer is stored in other buckets than the job has";
}

FittedOptimizer fit(const StateDict& stored, const OptimizerOptions& options, bool upgrades) {
  CommonState common(stored);
  if (upgrades) upgrade_groups(common);
  if (stated_form(common) != kByParameter) {
    throw_cannot_run("its content_metadata does not say {}", kByParameter);
  }
  if (options.experts == Experts::apart && !has_experts(stored)) {
    throw_cannot_run("its model has no experts");
  }
  const bool regroups = options.experts && options.experts != experts_of(common);
  if (regroups) regroup(common, *options.experts);
  FittedOptimizer fitted{.jobs = describe_jobs(stored, experts_of(common))};
  if (!upgrades && !regroups) return fitted;

  StateDictBuilder builder = StateDictBuilder::revising(stored);
  if (upgrades) upgrade_state(builder);
  replace_common_state(builder, common.pack());
  fitted.state_dict = std::move(builder).finish();
  return fitted;
}

}  // namespace

std::optional<std::string> find_optimizer_misfit(const StateDict& stored,
                                                 const StateDict& reference) {
  std::optional<std::string> misfit;
  if (has_state_by_parameter(stored) && has_state_by_parameter(reference)) {
    // A plan file, for one, has no common state. Its entries are then all that can be compared.
    refusal_of([&] { misfit = misfit_of(stored, reference); });
  }
  return misfit;
}

std::optional<FittedOptimizer> fit_optimizer(const StateDict& stored,
                                             const OptimizerOptions& options) {
  const bool upgrades = options.upgrade && is_in_model_space(stored);
  std::optional<FittedOptimizer> fitted;
  std::optional<std::string> refusal;
  if (upgrades || has_state_by_parameter(stored)) {
    if (options.any()) check_index(stored, {}).require_no_errors();
    refusal = refusal_of([&] { fitted = fit(stored, options, upgrades); });
  } else {
    for (const IndexFinding& found : stored.findings()) {
      if (has_code(found.finding, Code::megatron_optimizer)) refusal = found.finding.message;
    }
  }
  if (refusal && options.any()) {
    throw_cannot_run("{} cannot be applied to {}: {}", options.flag(), printable(stored.path()),
                     *refusal);
  }
  return fitted;
}

}  // namespace shardkit::megatron
