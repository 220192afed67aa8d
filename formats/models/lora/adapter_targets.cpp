#include "formats/models/lora/adapter_targets.hpp"

#include <algorithm>

#include "formats/models/loaded_tensors.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {

AdapterTargets::Names::Names(const Json& setting) {
  if (setting.is_string()) {
    // The rule erases a name that matches.
    const auto compile = [&] {
      pattern_ = std::make_shared<RenameRule>(fmt::format("^({})$=", setting.get<std::string>()));
    };
    is_known_ = lower_case(setting.get<std::string>()) != "all-linear" && !refusal_of(compile);
    return;
  }
  for (const Json& end : setting) {
    if (end.is_string()) ends_.push_back("." + unwrap_key(end.get<std::string>()).key);
  }
}

std::optional<bool> AdapterTargets::Names::has(const std::string& name) const {
  if (!is_known_) return std::nullopt;
  if (pattern_) return pattern_->apply(name).empty();
  const std::string dotted = "." + unwrap_key(name).key;
  return std::ranges::any_of(ends_, [&](const std::string& end) { return dotted.ends_with(end); });
}

AdapterTargets::AdapterTargets(const AdapterConfig& config)
    : config_(config),
      modules_(config.setting("target_modules")),
      excluded_(config.setting("exclude_modules")),
      parameters_(config.setting("target_parameters")) {}

/// PEFT's versions differ on which number in a name is the layer's.
std::optional<bool> AdapterTargets::is_in_chosen_layer(const std::string& module) const {
  const Json layers = config_.setting("layers_to_transform");
  if (layers.empty()) return true;
  // A module that is listed by its whole name is adapted in any layer.
  const Json listed = config_.setting("target_modules");
  if (std::count(listed.begin(), listed.end(), module) > 0) return true;
  bool has_chosen = false;
  bool has_other = false;
  for (const std::string& step : split(module, '.')) {
    if (const std::optional<int64_t> number = parse_integer(step)) {
      (std::count(layers.begin(), layers.end(), *number) > 0 ? has_chosen : has_other) = true;
    }
  }
  if (!has_chosen) return false;
  if (has_other || !config_.setting("layers_pattern").empty()) return std::nullopt;
  return true;
}

bool AdapterTargets::has_module(const std::string& module) const {
  return modules_.has(module) == true && excluded_.has(module) == false &&
         is_in_chosen_layer(module) == true && !config_.saves_whole(module + ".weight");
}

bool AdapterTargets::lacks_module(const std::string& module) const {
  // In each of these cases, PEFT adapts modules that the config does not name.
  if (config_.setting("target_modules").empty() || !config_.setting("target_parameters").empty() ||
      config_.setting("ensure_weight_tying") == true) {
    return false;
  }
  return modules_.has(module) == false || excluded_.has(module) == true ||
         is_in_chosen_layer(module) == false;
}

bool AdapterTargets::has_parameter(const std::string& tensor) const {
  return parameters_.has(tensor) == true;
}

}  // namespace shardkit::models
