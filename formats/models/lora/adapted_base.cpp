#include "formats/models/lora/adapted_base.hpp"

#include <algorithm>
#include <set>

#include "formats/models/architecture.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"

namespace shardkit::models {
namespace {

std::string first_step_of(const std::string& name) { return name.substr(0, name.find('.') + 1); }

TensorsByName tensors_by_name(const StateDict& weights) {
  TensorsByName tensors;
  for (const Weight& weight : possible_weights(weights)) {
    tensors.emplace(weight.name, *weight.entry);
  }
  return tensors;
}

/// The model's tensors that the adapter holds or has factors for.
std::vector<NamedTensor> tensors_named_by(const AdapterState& state) {
  std::map<std::string, Shape> shapes;
  for (const auto& [key, entry] : state.tensors) {
    if (!key.model_key.empty()) shapes.emplace(key.model_key, entry->shape);
  }
  for (const auto& [name, module] : state.modules) {
    shapes.emplace(name + ".weight", Shape{module.b->shape[0], module.a->shape[1]});
  }
  std::vector<NamedTensor> tensors;
  tensors.reserve(shapes.size());
  for (const auto& [name, shape] : shapes) tensors.push_back({.names = {name}, .shape = shape});
  return tensors;
}

/// The new name of each tensor that loading does no more to than rename it.
std::map<std::string, std::string> renames_on_load(std::span<const NamedTensor> tensors,
                                                   const Json& config) {
  const Correspondence loading = conversion_on_load(config, tensors);
  std::map<std::string, std::string> renamed;
  for (const Link& link : loading.links) {
    const NamedTensor& before = loading.hf[link.hf];
    const NamedTensor& after = loading.stored[link.stored];
    if (before.shape == after.shape && link.in_hf == link.in_stored) {
      renamed.emplace(before.names[0], after.names[0]);
    }
  }
  return renamed;
}

/// Notes what comes before the steps that both names end with.
void note_starts(const std::string& in_adapter, AdaptedBase& base) {
  std::vector<std::string> own = split(in_adapter, '.');
  std::vector<std::string> of_base = split(base.name_of(in_adapter), '.');
  const std::string first = of_base[0] + ".";
  if (own == of_base) base.starts_in_adapter.emplace(first, first);
  while (!own.empty() && !of_base.empty() && own.back() == of_base.back()) {
    own.pop_back();
    of_base.pop_back();
  }
  own.emplace_back();
  of_base.emplace_back();
  base.starts_in_adapter.emplace(join(of_base, "."), join(own, "."));
}

/// Chooses the prefix under which the most of `named` are found, and returns their number.
int64_t align_with_adapter(AdaptedBase& base, std::span<const NamedTensor> named,
                           const Json& config) {
  std::set<std::string> prefixes;
  const std::optional<Architecture> architecture = Architecture::of(config);
  if (architecture && !architecture->body_prefix().empty()) {
    prefixes.insert(architecture->body_prefix() + ".");
  } else {
    for (const auto& tensor : base.tensors) prefixes.insert(first_step_of(tensor.first));
    for (const NamedTensor& tensor : named) prefixes.insert(first_step_of(tensor.names[0]));
  }
  std::vector<BodyPrefix> candidates(1);
  for (const std::string& prefix : prefixes) {
    candidates.push_back({.removed = prefix});
    candidates.push_back({.added = prefix});
  }
  const auto count_found = [&](const BodyPrefix& prefix) {
    base.prefix = prefix;
    return std::ranges::count_if(named, [&](const NamedTensor& tensor) {
      return base.tensors.contains(base.name_of(tensor.names[0]));
    });
  };
  const BodyPrefix best = std::ranges::max(candidates, {}, count_found);
  return count_found(best);
}

}  // namespace

std::string BodyPrefix::name_in(const TensorsByName& tensors, const std::string& name) const {
  if (tensors.contains(name) || !name.starts_with(removed)) return name;
  return added + name.substr(removed.size());
}

std::string AdaptedBase::name_of(const std::string& name) const {
  const auto found = renamed.find(name);
  const bool is_renamed = found != renamed.end() && !tensors.contains(name);
  return prefix.name_in(tensors, is_renamed ? found->second : name);
}

std::string AdaptedBase::name_in_adapter(const std::string& name) const {
  // A longer start sorts after the one that it begins with.
  std::string own = name;
  for (const auto& [start, in_adapter] : starts_in_adapter) {
    if (name.starts_with(start)) own = in_adapter + name.substr(start.size());
  }
  return own;
}

AdaptedBase adopt_base(const hugging_face::BaseModel& base, const AdapterState& state,
                       const ModelRequest& request, StateDictBuilder& builder) {
  if (!base.weights) return {};
  check_index(*base.weights, request.runtime).require_no_errors();
  const std::optional<StateDict> plain =
      dequantize(*base.weights, base.config_of_weights, request.options.dequantize_to);
  const StateDict& saved = plain ? *plain : *base.weights;
  const StateDict in_memory = as_in_memory(saved, base.config_of_weights, request.runtime);
  const std::vector<NamedTensor> named = tensors_named_by(state);
  AdaptedBase newer{.tensors = tensors_by_name(in_memory),
                    .renamed = renames_on_load(named, base.config)};
  // Before transformers 5, experts were not fused in memory, and were as the files have them.
  AdaptedBase older{.tensors = tensors_by_name(saved)};
  const bool is_older =
      align_with_adapter(older, named, base.config) > align_with_adapter(newer, named, base.config);
  AdaptedBase chosen = std::move(is_older ? older : newer);
  for (const auto& module : state.modules) note_starts(module.first + ".weight", chosen);
  const AdoptedStorage storage = builder.adopt_storage_of(is_older ? saved : in_memory);
  for (auto& [name, entry] : chosen.tensors) entry = storage.renumbered(std::move(entry));
  return chosen;
}

}  // namespace shardkit::models
