/// A framework's rules, worked out for one model: every tensor of both sides, and what links them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/models/scope.hpp"
#include "lib/transform/rearrange.hpp"

namespace shardkit::models {

struct NamedTensor {
  std::vector<std::string> names;  ///< The first is its usual one.
  Shape shape;
  /// The dims on which a checkpoint may have more, which is padding.
  std::vector<size_t> padded_dims;
  size_t stacked_dims = 0;
  /// The other side has no place for it.
  bool stands_alone = false;
  /// If it stands alone and the framework needs it: the dtype of the zeros that it gets.
  std::optional<DType> zeros;
};

/// The elements that a stored tensor and one of transformers share.
struct Link {
  size_t stored = 0;
  size_t hf = 0;
  Shape sizes;
  AxisMap in_stored;
  AxisMap in_hf;
};

struct Correspondence {
  std::vector<NamedTensor> stored;
  std::vector<NamedTensor> hf;
  std::vector<Link> links;
  /// Some stacked tensor has no place for the layers that differ from the others. If so, the
  /// dialect cannot hold this model.
  bool has_holes = false;

  /// Links each of `tensors` that `hf` lacks to a stored one of the same name and shape.
  void keep_as_they_are(std::span<const NamedTensor> tensors);
};

/// Throws Error if a formula has no value, or two rules give the same tensor.
[[nodiscard]] Correspondence work_out(const Framework& framework, const Dialect& dialect,
                                      Scope& scope);

/// The steps of a stored key in a dialect, and the axes that become its first dims.
[[nodiscard]] std::pair<KeyPattern, std::vector<std::string>> unstack(const KeyPattern& key,
                                                                      const Dialect& dialect);

}  // namespace shardkit::models
