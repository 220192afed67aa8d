#include "formats/deepspeed/group_settings.hpp"

#include <algorithm>
#include <array>

#include "formats/deepspeed/saved_job.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr std::string_view kDecoupledDecay = "decoupled_weight_decay";
constexpr std::array kAdamStates = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
/// Settings of the optimizers that keep Adam's moments and make another update of them: the LAMBs
/// of DeepSpeed and Apex, NAdam, and Muon with its own Adam.
constexpr std::array kSettingsOfOthers = {"max_coeff", "grad_averaging", "momentum_decay",
                                          "use_muon"};
/// What DeepSpeed and Apex, and transformers' former AdamW, call the switch of the bias correction.
constexpr std::array kBiasSwitches = {"bias_correction", "correct_bias"};

// The settings that PyTorch 2.14's optimizers have beyond the usual ones, by their defaults.
constexpr std::array kFalseInAdam = {"amsgrad", "maximize", "capturable", "differentiable"};
constexpr std::array kFalseInSgd = {"maximize", "differentiable"};
constexpr std::array kNoneInBoth = {"foreach", "fused"};

bool has_setting(Value group, std::string_view name) {
  return pickle::find_item(group, name) != nullptr;
}

/// `name` must outlive the group.
void add_unless_set(Value group, std::string_view name, Value value) {
  if (has_setting(group, name)) return;
  pickle::mapping_items(group)->insert(pickle::mapping_items(group)->end(),
                                       {Value(Kind::text, name), value});
}

Value truth_value(bool truth) { return {Kind::boolean, int64_t{truth}}; }

/// The optimizer that the config has DeepSpeed make, in lower case. It is empty if the job made its
/// own, or saved only the path of its config.
std::string configured_optimizer(Value ds_config) {
  const Value type = item_or_none(item_or_none(ds_config, "optimizer"), "type");
  return type.is(Kind::text) ? lower_case(type.text()) : "";
}

/// Whether the weight decay is AdamW's and not Adam's; nothing if the files do not say.
std::optional<bool> has_decoupled_decay(Value group, Value ds_config, std::string_view version) {
  const std::string type = configured_optimizer(ds_config);
  if (type == "adamw" || has_setting(group, "correct_bias")) return true;
  if (type != "adam") return std::nullopt;
  const Value* mode = pickle::find_item(
      item_or_none(item_or_none(ds_config, "optimizer"), "params"), "adam_w_mode");
  if (mode != nullptr) return !is_falsy(*mode);
  // Earlier versions may have taken the setting out of the very config that they then saved.
  constexpr std::string_view kFirstKnownToKeepIt = "0.20.3";
  return natural_less(version, kFirstKnownToKeepIt) ? std::nullopt : std::optional(true);
}

}  // namespace

bool is_adam_group(Value group, std::span<const std::string> states, Value ds_config) {
  const std::string type = configured_optimizer(ds_config);
  const auto is_set = [&](const char* name) { return has_setting(group, name); };
  const auto is_adams = [](const std::string& state) {
    return std::ranges::count(kAdamStates, state) > 0;
  };
  return (type.empty() || type == "adam" || type == "adamw") && is_set("betas") && is_set("eps") &&
         std::ranges::none_of(kSettingsOfOthers, is_set) && std::ranges::all_of(states, is_adams);
}

std::vector<DoubtfulSetting> complete_adam_group(Value group, Value ds_config,
                                                 std::string_view version) {
  std::vector<DoubtfulSetting> doubts;
  for (const char* name : kBiasSwitches) {
    if (!has_setting(group, name) || !is_falsy(item_or_none(group, name))) continue;
    doubts.push_back({name, "the job's Adam did not correct its bias, and PyTorch's always does"});
  }
  // PyTorch's own older groups lack the setting too. For those the class of the new job's optimizer
  // decides, as it did when they were saved: Adam loads False, and AdamW overrides that.
  const std::optional<bool> is_decoupled = has_decoupled_decay(group, ds_config, version);
  if (!is_decoupled && !has_setting(group, kDecoupledDecay) &&
      has_setting(group, "bias_correction") && !is_falsy(item_or_none(group, "weight_decay"))) {
    doubts.push_back({std::string(kDecoupledDecay),
                      "no file says whether the job's weight decay was AdamW's or Adam's; --set "
                      "these to true if it left adam_w_mode on, and else to false"});
  }
  for (const char* name : kFalseInAdam) add_unless_set(group, name, truth_value(false));
  for (const char* name : kNoneInBoth) add_unless_set(group, name, Value());
  add_unless_set(group, kDecoupledDecay, truth_value(is_decoupled.value_or(false)));
  return doubts;
}

void complete_sgd_group(Value group) {
  if (!has_setting(group, "dampening") || !has_setting(group, "nesterov")) return;
  for (const char* name : kFalseInSgd) add_unless_set(group, name, truth_value(false));
  for (const char* name : kNoneInBoth) add_unless_set(group, name, Value());
}

}  // namespace shardkit::deepspeed
