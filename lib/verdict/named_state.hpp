/// Pairing the state that optimizers keep under their parameters' names with the weights.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// The tensors that an optimizer keeps for one parameter, such as its two moments.
struct NamedState {
  std::string_view name;
  std::vector<const Entry*> tensors;
};

/// Whether the entry is such a tensor. Most optimizers number their parameters instead.
[[nodiscard]] bool is_named_state(const Entry& entry);

/// Whether the entry is a weight that an optimizer could have such tensors for.
[[nodiscard]] bool is_trainable(const Entry& entry);

/// The state of each optimizer in the state dict, which must outlive the result.
[[nodiscard]] std::vector<std::vector<NamedState>> list_named_state(const StateDict& state_dict);

/// How an optimizer's names become the keys of one model. Wrappers add prefixes on both sides.
struct Naming {
  size_t dropped_bytes = 0;  ///< The length of a prefix that only the optimizer's names have.
  std::string prefix;        ///< The prefix that only the weights' keys have.

  /// Null if `weights` has no trainable weight for the parameter.
  [[nodiscard]] const Entry* find(const StateDict& weights, std::string_view name) const;

  friend bool operator==(const Naming&, const Naming&) = default;
};

/// A naming for each model in `weights` that the optimizer may belong to. It stops at `most`.
[[nodiscard]] std::vector<Naming> find_namings(std::span<const NamedState> optimizer,
                                               const StateDict& weights, size_t most);

}  // namespace shardkit
