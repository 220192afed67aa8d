/// The operations of transformers' conversions. They touch no elements, and only keep track of
/// where each part of a tensor comes from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/transform/rearrange.hpp"

namespace shardkit::models::saved_names {

/// A tensor that is made of pieces of others.
struct Assembly {
  struct Piece {
    size_t source = 0;  ///< The position of a tensor in the conversion's input.
    Shape sizes;
    AxisMap from;
    AxisMap to;
  };

  Shape shape;
  std::vector<Piece> pieces;

  /// All of one input tensor, as it is.
  [[nodiscard]] static Assembly whole(size_t source, const Shape& shape);
};

/// The tensors for each pattern of a rule. A pattern with a `*` has several, and any other has one.
using Operands = std::vector<std::vector<Assembly>>;

struct Operation {
  enum class Kind : std::uint8_t {
    stack,        ///< Makes one tensor of those of each pattern.
    unstack,      ///< Undoes that.
    concatenate,  ///< Makes one tensor of all.
    /// Cuts one tensor into a part for each target, or into `count` parts for the only target.
    /// `sizes` are their proportions; without them it cuts as torch.chunk does.
    split,
    /// Swaps `dim` and `other_dim`. With `sizes`, only if that is how the two come to have them.
    transpose,
    /// Puts the even rows before the odd ones, in each of `count` blocks.
    unzip,
    unknown,
  };

  Kind kind = Kind::unknown;
  std::string name;
  size_t dim = 0;
  size_t other_dim = 0;
  bool is_inverse = false;
  std::optional<int64_t> count;
  Shape sizes;
  std::vector<size_t> only;  ///< The patterns that unzip applies to, if not to all.
};

/// Applies an operation of a known kind to tensors that have elements, for a rule with
/// `target_count` targets. Returns false, and spoils `operands`, if their shapes do not allow it.
[[nodiscard]] bool apply_operation(const Operation& operation, size_t target_count,
                                   Operands& operands);

}  // namespace shardkit::models::saved_names
