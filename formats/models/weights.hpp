/// Finding a model's weights among the keys of a training checkpoint.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/models/correspondence.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

struct Weight {
  std::string name;  ///< Its key, without the steps that wrappers such as torch.compile put in.
  const Entry* entry = nullptr;
};

/// The tensors that are not plainly training state, or a cache that a model makes for itself.
[[nodiscard]] std::vector<Weight> possible_weights(const StateDict& state_dict);

/// How some weights fit the tensors that are wanted.
struct Fit {
  /// For each wanted tensor, the entries under its names.
  std::vector<std::vector<const Entry*>> found;
  std::vector<std::string> missing;
  /// The weights that lie with those that were found, and are not wanted. Their names have lost the
  /// prefix.
  std::vector<Weight> extra;
  /// Prefixes that hold the model equally well, if there are several and none is plainly its own.
  std::vector<std::string> rivals;

  [[nodiscard]] size_t misfits() const { return missing.size() + extra.size(); }
};

/// Under the prefix that has the most of `wanted`.
[[nodiscard]] Fit fit_weights(std::span<const Weight> weights, std::span<const NamedTensor> wanted);

/// For a model of which nothing is known: the tensors of the largest dict, under their keys in it.
[[nodiscard]] std::vector<NamedTensor> guess_tensors(std::span<const Weight> weights);

}  // namespace shardkit::models
