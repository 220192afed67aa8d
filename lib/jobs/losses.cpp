#include "lib/jobs/losses.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Whether --rename changed the name of the parameter that some optimizer state belongs to.
bool renames_parameter(const Entry& entry) {
  const auto name = [](const std::string& key) {
    return key.substr(std::min(key.find("state."), key.size()));
  };
  return name(entry.key) != name(entry.stored_key());
}

bool lists_parameters(const Entry& entry) {
  return !entry.is_tensor && glob_matches("*param_groups.*params", entry.key);
}

}  // namespace

bool is_optimizer_state(const Entry& entry) {
  const auto has = [&](const char* word) { return entry.key.find(word) != std::string::npos; };
  return has("optim") || has("exp_avg") || has("momentum_buffer");
}

void warn_of_planned_losses(const WriteJob& job) {
  const StateDict& source = job.state_dict();
  const auto is_narrowed = [&](const Entry& entry) {
    return is_optimizer_state(entry) && job.dtype(entry) != entry.dtype &&
           element_bytes(job.dtype(entry)) <= element_bytes(entry.dtype);
  };
  const auto is_unwrapped = [&](const Entry& entry) { return job.source.form_of(entry).unwrapped; };
  job.warnings.warn_of_keys(Code::narrowed_state,
                            "optimizer state loses precision, so training will not resume exactly",
                            keys_where(source, is_narrowed));
  job.warnings.warn_of_keys(
      Code::unwrapped,
      "wrapper subclasses become the plain tensors in them, without their other attributes",
      keys_where(source, is_unwrapped));
  if (std::any_of(source.entries().begin(), source.entries().end(), renames_parameter)) {
    job.warnings.warn_of_keys(Code::stale_names,
                              "--rename changes no value, so these still list the old names, and "
                              "the optimizer will not load",
                              keys_where(source, lists_parameters));
  }
}

void warn_of_cast_losses(const CopyPlan& plan, std::span<const CastLosses> losses,
                         Findings& warnings) {
  const auto warn = [&](Code code, int64_t CastLosses::*field, std::string_view outcome) {
    int64_t total = 0;
    std::vector<std::string> keys;
    for (size_t i = 0; i < losses.size(); ++i) {
      total += losses[i].*field;
      if (losses[i].*field > 0) keys.push_back(plan.items[i].entry->key);
    }
    warnings.warn_of_keys(code, fmt::format("{} became {}", count_of(total, "value"), outcome),
                          keys);
  };
  warn(Code::overflow, &CastLosses::overflows, "infinite");
  warn(Code::underflow, &CastLosses::underflows, "zero");
}

}  // namespace shardkit
