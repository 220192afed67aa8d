#include "formats/models/lora/completeness.hpp"

#include <algorithm>

#include "formats/models/base_modules.hpp"
#include "formats/models/lora/adapter_targets.hpp"
#include "formats/models/lora/tied_tensors.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"

namespace shardkit::models {
namespace {

std::vector<std::string> names_of_models_tensors(const AdapterState& state) {
  std::vector<std::string> names;
  for (const PeftTensor& tensor : state.tensors) names.push_back(tensor.key.model_key);
  return names;
}

[[noreturn]] void refuse_unsaved(const AdapterConfig& config, const std::string& name) {
  throw_cannot_run(
      "the adapter lacks {}, which the modules_to_save of {} says was trained; use a checkpoint "
      "that has it or, if the job did not train it, take it out of that list",
      quote(name), printable(config.path()));
}

}  // namespace

void require_as_configured(const AdapterState& state) {
  for (const PeftTensor& tensor : state.left_out) {
    const bool is_of_other = !tensor.key.adapter.empty() && tensor.key.adapter != state.name;
    if (is_of_other || (!state.is_saved_whole(tensor) && !state.is_trained_bias(tensor))) continue;
    throw_cannot_run(
        "--include or --exclude leaves out {}, which {} says was trained; keep it, or change that "
        "config's {}",
        quote(tensor.entry->key), printable(state.config.path()),
        state.is_saved_whole(tensor) ? "modules_to_save" : "bias");
  }
  const AdapterTargets targets(state.config);
  for (const auto& module : state.modules) {
    if (!targets.lacks_module(module.first)) continue;
    throw_cannot_run(
        "the adapter has factors for {}, which {} does not target, so PEFT would pass over them; "
        "use the job's own config, correct its target_modules, or leave them out with --exclude",
        quote(module.first), printable(state.config.path()));
  }
}

void require_saved_modules(const AdapterState& state) {
  std::vector<std::string> trained;
  for (const PeftTensor& tensor : state.tensors) {
    if (state.is_saved_whole(tensor)) trained.push_back(tensor.key.model_key);
  }
  for (const PeftTensor& tensor : state.tensors) {
    const LoraKey& key = tensor.key;
    if (key.tensor == LoraTensor::original && state.config.saves_whole(key.model_key) &&
        std::ranges::count(trained, key.model_key) == 0) {
      refuse_unsaved(state.config, key.model_key);
    }
  }
  // PEFT ignores a listed module that the model lacks, and a whole state shows that it does.
  if (state.holds_model()) return;
  const std::vector<std::string> absent = state.config.unsaved_modules(trained);
  if (!absent.empty()) refuse_unsaved(state.config, absent[0]);
}

void require_all_trained(const AdapterState& state, const AdaptedBase& base,
                         const std::set<std::string>& changed, const Json& model_config) {
  const AdapterConfig& config = state.config;
  const std::optional<Architecture> architecture = Architecture::of(model_config);
  BaseModules untouched(model_config, architecture);
  for (const std::string& name : changed) untouched.add_trained(name);
  const TiedNames ties = find_ties(model_config, base.tensors);
  const auto is_absent = [&](const std::string& name) {
    const bool follows_tie = ties.contains(name) && config.setting("ensure_weight_tying") == true;
    return !changed.contains(name) && !follows_tie && !untouched.may_fill(name);
  };

  const AdapterTargets targets(config);
  const auto require_trained = [&](const std::string& name, const Entry& entry) {
    const std::string own = base.name_in_adapter(name);
    const bool is_weight = last_name_of(name) == "weight";
    // A job that saves only what it trains has no buffers.
    if ((is_weight || last_name_of(name) == "bias") && config.saves_whole(own) && is_absent(name)) {
      refuse_unsaved(config, own);
    }
    const bool is_targeted =
        entry.shape.size() > 1 && (targets.has_parameter(own) ||
                                   (is_weight && targets.has_module(std::string(module_of(own)))));
    if (!is_targeted || !is_absent(name)) return;
    throw_cannot_run(
        "the adapter has no factors for {}, which {} targets; either a part of it was left out or "
        "never saved, or it was trained on another model. If the job did not adapt that module, "
        "list it in the config's exclude_modules",
        quote(own), printable(config.path()));
  };
  for (const auto& [name, entry] : base.tensors) require_trained(name, entry);
  for (const auto& [copy, original] : ties) {
    if (base.tensors.contains(original)) require_trained(copy, base.tensors.at(original));
  }
  // The base need not have the head of a task.
  for (const std::string& module : config.unsaved_modules(names_of_models_tensors(state))) {
    if (is_head_of_task(module)) refuse_unsaved(config, module);
  }
}

}  // namespace shardkit::models
