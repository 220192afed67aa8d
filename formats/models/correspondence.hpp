/// A family's rules applied to one config: the tensors that a framework stores, those that
/// transformers has, and the links between the two sides, which serve both directions.
///
/// A mapping is only a transform. add_rearranged() turns the links into strided views of the stored
/// records, so reading, copying and checking CRCs know nothing of models.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/models/scope.hpp"
#include "lib/transform/rearrange.hpp"

namespace shardkit::models {

/// How tensor parallelism cuts a tensor. The dim is made of equal runs, such as the gate's rows and
/// the up-projection's, and each rank has its slice of each run.
struct TensorCut {
  size_t dim = 0;
  int64_t runs = 1;
  bool is_optional = false;  ///< As Rule::may_be_whole.
};

struct NamedTensor {
  std::vector<std::string> names;  ///< The first is the tensor's usual name.
  Shape shape;
  /// The dims on which the stored tensor may be longer than `shape`. The surplus is padding.
  std::vector<size_t> padded_dims;
  /// How many of the first dims stack the tensors of several layers or experts.
  size_t stacked_dims = 0;
  /// The other side has no place for this tensor.
  bool has_no_counterpart = false;
  /// Set if the framework needs this tensor though it has no counterpart. It is then written as
  /// zeros of this dtype.
  std::optional<DType> zeros;
  std::optional<TensorCut> cut = {};
};

/// The elements that a stored tensor and a tensor of transformers share. `stored` and `hf` are
/// positions in the Correspondence's lists of those names.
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
  /// True if the links leave some stacked tensor partly unfilled, because the model's layers
  /// differ. The dialect then cannot hold this model.
  bool has_holes = false;

  /// Adds each of `tensors` that `hf` lacks to both sides, under the same name and shape.
  void link_unchanged(std::span<const NamedTensor> tensors);
};

/// Fills the framework's rules with the sizes that `scope` gives. Throws Error if a formula has no
/// value, or two rules give the same tensor.
[[nodiscard]] Correspondence apply_config(const Framework& framework, const Dialect& dialect,
                                          Scope& scope);

/// Splits a rule's key into the key that the dialect stores, and the axes that the dialect stacks,
/// which become the tensor's first dims.
[[nodiscard]] std::pair<KeyPattern, std::vector<std::string>> unstack(const KeyPattern& key,
                                                                      const Dialect& dialect);

}  // namespace shardkit::models
