#include "formats/models/lora/adapted_base.hpp"

#include <algorithm>
#include <set>

#include "formats/models/architecture.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/weights.hpp"
#include "lib/check/index_check.hpp"

namespace shardkit::models {
namespace {

std::string first_step_of(const std::string& name) { return name.substr(0, name.find('.') + 1); }

TensorsByName tensors_by_name(const StateDict& weights) {
  TensorsByName tensors;
  for (const Weight& weight : possible_weights(weights))
    tensors.emplace(weight.name, *weight.entry);
  return tensors;
}

/// Chooses the prefix under which the most adapted modules are found, and returns their number.
int64_t align_with_adapter(AdaptedBase& base, const AdapterState& state, const Json& config) {
  std::set<std::string> prefixes;
  const std::optional<Architecture> architecture = Architecture::of(config);
  if (architecture && !architecture->body_prefix().empty()) {
    prefixes.insert(architecture->body_prefix() + ".");
  } else {
    for (const auto& tensor : base.tensors) prefixes.insert(first_step_of(tensor.first));
    for (const auto& module : state.modules) prefixes.insert(first_step_of(module.first));
  }
  std::vector<BodyPrefix> candidates(1);
  for (const std::string& prefix : prefixes) {
    candidates.push_back({.removed = prefix});
    candidates.push_back({.added = prefix});
  }
  const auto count_found = [&](const BodyPrefix& prefix) {
    return std::ranges::count_if(state.modules, [&](const auto& module) {
      return base.tensors.contains(prefix.name_in(base.tensors, module.first + ".weight"));
    });
  };
  base.prefix = std::ranges::max(candidates, {}, count_found);
  return count_found(base.prefix);
}

}  // namespace

std::string BodyPrefix::name_in(const TensorsByName& tensors, const std::string& name) const {
  if (tensors.contains(name) || !name.starts_with(removed)) return name;
  return added + name.substr(removed.size());
}

AdaptedBase adopt_base(const hugging_face::BaseModel& base, const AdapterState& state,
                       const ModelRequest& request, StateDictBuilder& builder) {
  if (!base.weights) return {};
  check_index(*base.weights, request.runtime).require_no_errors();
  const std::optional<StateDict> plain =
      dequantize(*base.weights, base.config_of_weights, request.options.dequantize_to);
  const StateDict& saved = plain ? *plain : *base.weights;
  const StateDict in_memory = as_in_memory(saved, base.config_of_weights, request.runtime);
  // Before transformers 5, the names in memory were mostly those in the files.
  AdaptedBase newer{.tensors = tensors_by_name(in_memory)};
  AdaptedBase older{.tensors = tensors_by_name(saved)};
  const bool is_older =
      align_with_adapter(older, state, base.config) > align_with_adapter(newer, state, base.config);
  AdaptedBase chosen = std::move(is_older ? older : newer);
  const AdoptedStorage storage = builder.adopt_storage_of(is_older ? saved : in_memory);
  for (auto& [name, entry] : chosen.tensors) entry = storage.renumbered(std::move(entry));
  return chosen;
}

}  // namespace shardkit::models
