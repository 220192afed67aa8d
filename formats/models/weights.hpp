/// What the keys of a state dict tell: which are a model's weights, and of which family.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "formats/models/correspondence.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

struct Weight {
  std::string name;  ///< The key, less what wrappers such as torch.compile put into it.
  const Entry* entry = nullptr;
};

/// Whether the tensor is a buffer which some versions of a library save, and none loads.
[[nodiscard]] bool is_cache(const Entry& tensor);

/// False for a key or a prefix of a copy of the model, such as its moving average.
[[nodiscard]] bool names_primary_copy(const std::string& key);

/// The tensors that are not plainly training state, or a cache that a model makes for itself. A
/// few classes do load such a buffer, and `is_loaded` tells their names.
[[nodiscard]] std::vector<Weight> possible_weights(
    const StateDict& state_dict, const std::function<bool(std::string_view)>& is_loaded = {});

/// Each entry of a state dict that holds only a model, under its key.
[[nodiscard]] std::vector<Weight> weights_of(const StateDict& model);

/// How the weights of a state dict fit the tensors that a model wants.
struct Fit {
  /// What the keys have before the wanted names.
  std::string prefix;
  /// For each wanted tensor, the entries under its names.
  std::vector<std::vector<const Entry*>> found;
  /// The names of the wanted tensors that were not found.
  std::vector<std::string> missing;
  /// The weights that lie in the same dict as the found ones, but are not wanted. Their names are
  /// given without the model's prefix.
  std::vector<Weight> extra;
  /// Set if several prefixes hold the model equally well, and their names do not tell the model
  /// from its copies.
  std::vector<std::string> ambiguous_prefixes;

  [[nodiscard]] size_t misfits() const { return missing.size() + extra.size(); }
};

/// The entries that were found.
[[nodiscard]] std::set<const Entry*> used_entries(const Fit& fit);

/// Looks for `wanted` among `weights`, under the prefix that has the most of them.
[[nodiscard]] Fit fit_weights(std::span<const Weight> weights, std::span<const NamedTensor> wanted);

/// The weights that have known names under the prefix that has the most of those, without it.
[[nodiscard]] std::vector<Weight> weights_with_known_names(
    std::span<const Weight> weights, const std::function<bool(std::string_view)>& is_known);

[[nodiscard]] std::vector<NamedTensor> as_tensors(std::span<const Weight> weights);

/// For a model that has no mapping: the tensors of the largest dict, under their keys in that dict.
/// A copy of the model in the same dict is left out.
[[nodiscard]] std::vector<NamedTensor> tensors_of_largest_dict(std::span<const Weight> weights);

/// Implements Models::guess_family(), which states the contract.
[[nodiscard]] std::optional<std::string> guess_family(const StateDict& state_dict);

/// Whether several weights have names that only a training framework gives, in any family.
[[nodiscard]] bool has_framework_names(const StateDict& state_dict);

}  // namespace shardkit::models
