/// Finding the one PEFT model among the keys of a state dict, and the config that goes with it.
#pragma once

#include <map>
#include <set>

#include "formats/models/lora/adapter_config.hpp"
#include "formats/models/lora/adapter_keys.hpp"
#include "lib/format/registry.hpp"

namespace shardkit::models {

/// A tensor of the PEFT model. The key that was parsed starts with the name of a module.
struct PeftTensor {
  LoraKey key;
  const Entry* entry = nullptr;
};

struct AdaptedModule {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
  const Entry* magnitude = nullptr;
  bool is_embedding = false;
};

struct AdapterState {
  AdapterConfig config;
  std::string name;  ///< Such as "default". It is empty if the keys have none.
  std::vector<PeftTensor> tensors;
  std::vector<PeftTensor> left_out;  ///< What the job stored, and the key flags do not select.
  /// Each has both factors. Their rank is the config's, unless that has `target_parameters`.
  std::map<std::string, AdaptedModule> modules;

  /// Whether the tensor is the trained copy of one of `modules_to_save`.
  [[nodiscard]] bool is_saved_whole(const PeftTensor& tensor) const {
    return tensor.key.tensor == LoraTensor::saved ||
           (tensor.key.tensor == LoraTensor::plain && config.saves_whole(tensor.key.model_key));
  }
  /// Whether the tensor is a bias of the model that the config's `bias` says was trained.
  [[nodiscard]] bool is_trained_bias(const PeftTensor& tensor) const;
  /// Whether the job stored its frozen weights, and so all of its model.
  [[nodiscard]] bool holds_model() const;
};

/// The name that transformers gives the output layer of nearly every language model.
constexpr std::string_view kOutputLayer = "lm_head";

[[nodiscard]] bool has_lora_factors(const StateDict& state_dict);

/// Whether any key shows that PEFT's own wrapper held the model.
[[nodiscard]] bool has_peft_prefix(const StateDict& state_dict);

/// The config of the adapter with this name, or of the only one, wherever its job keeps it.
[[nodiscard]] std::optional<AdapterConfig> find_adapter_config(const ModelRequest& request,
                                                               const std::string& adapter = {});

/// Requires has_lora_factors(). Throws Error unless there is one whole LoRA adapter whose settings
/// are known. The result points into `selected` and `request.stored`.
[[nodiscard]] AdapterState read_adapter_state(const StateDict& selected,
                                              const ModelRequest& request);

/// Throws Error unless the factors have the rank that the config gives their module.
void require_rank(const std::string& name, const AdaptedModule& module,
                  const AdapterConfig& config);

/// The `used` entries of `source` with their findings. That a job left its frozen weights unsaved
/// is none of those, since an adapter does without them.
[[nodiscard]] StateDict only_used(const StateDict& source, const std::set<const Entry*>& used);

/// Throws Error, which names the kind, for an adapter that is no LoRA.
[[noreturn]] void refuse_other_kind(const AdapterConfig& config);

}  // namespace shardkit::models
