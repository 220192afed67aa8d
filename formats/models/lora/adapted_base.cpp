#include "formats/models/lora/adapted_base.hpp"

#include <algorithm>
#include <set>

#include "formats/models/architecture.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/keys.hpp"
#include "lib/check/index_check.hpp"
#include "lib/transform/computed.hpp"

namespace shardkit::models {
namespace {

constexpr const char* kTiesEmbeddings = "tie_word_embeddings";

std::string first_step_of(const std::string& name) { return name.substr(0, name.find('.') + 1); }

TensorsByName tensors_by_name(const StateDict& weights) {
  TensorsByName tensors;
  for (const Weight& weight : possible_weights(weights)) tensors.emplace(weight.name, *weight.entry);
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

/// A config may say so for itself, or for the text model in it.
void untie_embeddings(Json& config) {
  config[kTiesEmbeddings] = false;
  for (Json& nested : config) {
    if (nested.is_object() && nested.contains(kTiesEmbeddings)) nested[kTiesEmbeddings] = false;
  }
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
      dequantize(*base.weights, base.config, request.options.dequantize_to);
  const StateDict& saved = plain ? *plain : *base.weights;
  const StateDict in_memory = as_in_memory(saved, base.config, request.runtime);
  // Before transformers 5, the names in memory were mostly those in the files.
  AdaptedBase newer{.tensors = tensors_by_name(in_memory)};
  AdaptedBase older{.tensors = tensors_by_name(saved)};
  const bool is_older = align_with_adapter(older, state, base.config) >
                        align_with_adapter(newer, state, base.config);
  AdaptedBase chosen = std::move(is_older ? older : newer);
  const AdoptedStorage storage = builder.adopt_storage_of(is_older ? saved : in_memory);
  for (auto& [name, entry] : chosen.tensors) entry = storage.renumbered(std::move(entry));
  return chosen;
}

std::optional<std::string> find_tied_embedding(const Json& config, const TensorsByName& tensors,
                                               const std::string& head) {
  if (const std::optional<Architecture> architecture = Architecture::of(config)) {
    if (const std::optional<std::string> tied = architecture->tied_to(head)) {
      const std::string name = BodyPrefix{.removed = first_step_of(*tied)}.name_in(tensors, *tied);
      if (tensors.contains(name)) return name;
    }
  }
  // Where the class is unknown, the embedding is the one other matrix with a row for each token.
  const Json settings = with_defaults(config);
  if (head != std::string(kOutputLayer) + ".weight" ||
      settings.value(kTiesEmbeddings, Json()) != true) {
    return std::nullopt;
  }
  const Json tokens = settings.value("vocab_size", Json());
  std::vector<std::string> tables;
  for (const auto& [name, entry] : tensors) {
    if (name != head && entry.shape.size() == 2 && tokens == entry.shape[0]) tables.push_back(name);
  }
  if (tables.size() > 1) {
    std::erase_if(tables, [](const std::string& name) { return std::ranges::any_of(name, is_digit); });
  }
  if (tables.size() != 1) return std::nullopt;
  return tables[0];
}

hugging_face::BaseModel with_own_head(hugging_face::BaseModel base, const Entry& head) {
  untie_embeddings(base.config);
  // Without its text, the config is printed anew.
  base.config_text.clear();
  base.config_text = hugging_face::config_for_export(base, /*is_quantized=*/true);
  const auto is_head = [&](const Entry& entry) { return entry.key.ends_with(head.key); };
  if (!base.weights || std::ranges::any_of(base.weights->entries(), is_head)) return base;
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(*base.weights);
  builder.keep_findings_of(*base.weights);
  for (const Entry& entry : base.weights->entries()) builder.add_entry(entry);
  builder.add_entry(zeros(builder, {.key = head.key, .dtype = head.dtype, .shape = head.shape}));
  base.weights = std::move(builder).finish();
  return base;
}

}  // namespace shardkit::models
