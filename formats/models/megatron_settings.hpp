/// What we know of Megatron's settings, from megatron-defaults.json and megatron-settings.json.
///
/// Mappings know a setting by the name that it has in Megatron-LM's `args`. The model configs of
/// Megatron-Core and Megatron-Bridge spell some otherwise, and are translated both ways.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/models/expression.hpp"

namespace shardkit::models {

/// Settings that change what a model computes, where `condition` holds.
struct ShapingGroup {
  std::string reason;
  Expression condition;
  std::vector<std::string> names;
};

[[nodiscard]] std::span<const ShapingGroup> shaping_settings();

/// Whether the value of a model setting has the effect of its default.
[[nodiscard]] bool is_at_default(const std::string& name, const Json& value);

/// Whether a shaping setting that no formula names is a loss even if the mapping does not account
/// for all settings.
[[nodiscard]] bool is_lost_under_any_mapping(const std::string& name);

/// Whether Megatron or Megatron-Bridge has a setting of this name, for the model or for anything
/// else.
[[nodiscard]] bool is_known_setting(const std::string& name);

/// The `args` that a job saved, with today's names beside those of older versions.
[[nodiscard]] Json with_current_names(Json args);

/// A saved model config, which may nest that of its transformer, as `args`. Throws Fault if a
/// flag is text.
[[nodiscard]] Json args_of_model_config(const Json& model);

/// The run_config.yaml from which Megatron-Bridge builds the model of `args`.
[[nodiscard]] Json run_config_of(const Json& args);

}  // namespace shardkit::models
