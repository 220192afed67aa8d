#include "formats/models/lora/mergeable.hpp"

#include <algorithm>
#include <array>

#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

constexpr std::string_view kMergeWithPeft =
    "merge it with PEFT, or leave out --model to export it as an adapter";

// These follow LoraConfig of PEFT 0.22.
constexpr auto kMergeableSettings = std::to_array<std::string_view>(
    {// The merge applies these.
     "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora",
     "fan_in_fan_out", "modules_to_save", "ensure_weight_tying", "init_lora_weights",
     "target_parameters",
     // The keys show what these have done.
     "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias",
     // These count only under a switch that has its own rule.
     "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
     "megatron_core", "qalora_group_size",
     // These do not shape the trained model. The last is from PEFT's first releases.
     "lora_dropout", "runtime_config", "inference_mode", "task_type", "auto_mapping", "revision",
     "base_model_name_or_path", "peft_version", "merge_weights"});

constexpr auto kInitsOfFactorsAlone =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

bool is_turned_off(const Json& value) {
  return value.is_string() ? value.get<std::string>().empty() : value.empty() || value == false;
}

}  // namespace

void require_mergeable(const AdapterState& state) {
  const AdapterConfig& config = state.config;
  for (const auto& item : config.settings().items()) {
    if (is_turned_off(item.value()) || std::ranges::count(kMergeableSettings, item.key()) > 0) {
      continue;
    }
    throw_cannot_run("{} sets {}, and such an adapter is not merged here; {}",
                     printable(config.path()), quote(item.key()), kMergeWithPeft);
  }
  for (const PeftTensor& tensor : state.tensors) {
    if (tensor.key.tensor != LoraTensor::other) continue;
    throw_cannot_run("{} is a tensor of neither LoRA nor DoRA, and is not merged here; {}",
                     quote(tensor.entry->key), kMergeWithPeft);
  }
  // verl's settings do not say, so there all modules must only be alike.
  const bool uses_dora = config.text().empty() ? state.modules.begin()->second.magnitude != nullptr
                                               : config.setting("use_dora") == true;
  for (const auto& [name, module] : state.modules) {
    if ((module.magnitude != nullptr) == uses_dora) continue;
    throw_cannot_run("use_dora is {} for {}, but {} has {} lora_magnitude_vector", uses_dora,
                     printable(config.path()), quote(name), uses_dora ? "no" : "a");
  }
}

void require_unchanged_base(const AdapterConfig& config) {
  const Json init = config.setting("init_lora_weights");
  if (!init.is_string()) return;
  if (std::ranges::count(kInitsOfFactorsAlone, lower_case(init.get<std::string>())) > 0) return;
  throw_cannot_run(
      "{} has the init_lora_weights {}, which changes the base's weights before training, and the "
      "checkpoint lacks the changed ones; merge it with PEFT, or if --model has the changed "
      "weights, set init_lora_weights to true",
      printable(config.path()), quote(init.get<std::string>()));
}

}  // namespace shardkit::models
