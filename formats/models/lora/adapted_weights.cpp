#include "formats/models/lora/adapted_weights.hpp"

#include <algorithm>

#include "formats/models/lora/adapter_targets.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"

namespace shardkit::models {
namespace {

using WeightsByName = std::map<std::string, AdaptedWeight>;

struct TargetedParameter {
  std::string name;
  std::string name_in_config;
  Shape shape;
};

/// PEFT lays the factors of a stack's matrices end to end.
bool fits(const AdaptedModule& factors, const TargetedParameter& parameter, bool is_transposed,
          const AdapterConfig& config) {
  const Shape& shape = parameter.shape;
  const bool is_stack = shape.size() == 3;
  if (!is_stack && (shape.size() != 2 || is_transposed)) return false;
  const int64_t rank = config.rank_of(parameter.name_in_config);
  const int64_t ranks = factors.a->shape[0];
  int64_t outputs = shape[shape.size() - 2];
  int64_t inputs = shape.back();
  if (is_transposed) std::swap(outputs, inputs);
  return rank > 0 && ranks % rank == 0 && ranks / rank == (is_stack ? shape[0] : 1) &&
         factors.a->shape == Shape{ranks, inputs} && factors.b->shape == Shape{outputs, ranks};
}

/// Which way round the stacks lie depends on the module's class and on PEFT's version, and is the
/// same for all in one module.
WeightsByName pair_by_shapes(const std::string& module, std::span<const AdaptedModule* const> all,
                             std::span<const TargetedParameter> parameters,
                             const AdapterConfig& config) {
  std::vector<WeightsByName> ways;
  bool is_ambiguous = false;
  for (const bool is_transposed : {false, true}) {
    WeightsByName way;
    size_t fitting_pairs = 0;
    for (const AdaptedModule* factors : all) {
      for (const TargetedParameter& parameter : parameters) {
        const bool lies_so = is_transposed && parameter.shape.size() == 3;
        if (!fits(*factors, parameter, lies_so, config)) continue;
        way[parameter.name] = {factors, parameter.name_in_config, lies_so};
        ++fitting_pairs;
      }
    }
    const auto is_placed = [&](const AdaptedModule* factors) {
      return std::ranges::any_of(way,
                                 [&](const auto& one) { return one.second.factors == factors; });
    };
    is_ambiguous |= fitting_pairs > way.size() || way.size() > all.size();
    const auto is_turned = [](const auto& one) { return one.second.is_transposed.value_or(false); };
    if (std::ranges::all_of(all, is_placed) &&
        std::ranges::any_of(way, is_turned) == is_transposed) {
      ways.push_back(std::move(way));
    }
  }
  if (is_ambiguous || ways.size() > 1) {
    throw_cannot_run(
        "the shapes do not tell how the factors of {} apply to its target_parameters; merge it "
        "with PEFT, or leave out --model to export it as an adapter",
        quote(module));
  }
  if (ways.empty()) {
    throw_cannot_run(
        "the factors of {} do not fit its target_parameters, such as {}, which is {}; either {} is "
        "of another job, or the adapter was trained on another model",
        quote(module), quote(parameters[0].name), format_shape(parameters[0].shape),
        printable(config.path()));
  }
  return std::move(ways[0]);
}

}  // namespace

WeightsByName find_adapted_weights(const AdapterState& state, const AdaptedBase& base,
                                   const TensorsByName& tensors) {
  std::map<std::string, std::vector<const AdaptedModule*>> factors_by_module;
  for (const auto& [name, factors] : state.modules) {
    factors_by_module[without_base_layers(name)].push_back(&factors);
  }
  const AdapterTargets targets(state.config);
  WeightsByName weights;
  for (const auto& [module, factors] : factors_by_module) {
    const std::string weight = base.name_of(module + ".weight");
    const std::string parent(module_of(weight));
    std::vector<TargetedParameter> parameters;
    for (auto tensor = tensors.lower_bound(parent + ".");
         tensor != tensors.end() && tensor->first.starts_with(parent + "."); ++tensor) {
      const std::string own = module + tensor->first.substr(parent.size());
      if (module_of(tensor->first) == parent && targets.has_parameter(own)) {
        parameters.push_back({tensor->first, own, tensor->second.shape});
      }
    }
    if (!parameters.empty()) {
      weights.merge(pair_by_shapes(module, factors, parameters, state.config));
    } else if (factors.size() > 1 && tensors.contains(weight)) {
      throw_cannot_run("{} has several pairs of factors, and {} names no target_parameters in it",
                       quote(module), printable(state.config.path()));
    } else {
      weights[weight] = {.factors = factors[0], .name_in_config = module};
    }
  }
  return weights;
}

}  // namespace shardkit::models
