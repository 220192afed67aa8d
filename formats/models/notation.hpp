/// How a rule of a mapping file spells a tensor: "layers.{layer}.qkv [(group q+k+v head) hidden]".
#pragma once

#include <span>
#include <string>
#include <vector>

namespace shardkit::models {

/// As the last term of a sum, this stands for padding of any length.
constexpr std::string_view kPadding = "_";

struct KeyPattern {
  /// The key, split at its dots. A step in braces is an axis, whose index takes its place.
  std::vector<std::string> steps;

  /// The axis that a step stands for; empty if it is plain text.
  [[nodiscard]] static std::string_view axis_of(std::string_view step);
  [[nodiscard]] std::vector<std::string> axes() const;
};

/// A factor of a dim is one axis, or a sum of axes that lie end to end.
using Factor = std::vector<std::string>;

struct Dim {
  std::vector<Factor> factors;  ///< From the outermost to the innermost.
  bool is_padded = false;
};

struct TensorPattern {
  KeyPattern key;
  std::vector<Dim> dims;

  /// The axes of the key, and then those of the dims.
  [[nodiscard]] std::vector<std::string> axes() const;
  /// The tensor's one factor that has several terms; empty if there is none.
  [[nodiscard]] Factor sum() const;
};

// Both throw Fault on bad syntax.
[[nodiscard]] KeyPattern parse_key(std::string_view text);
[[nodiscard]] TensorPattern parse_tensor(std::string_view text);

/// Throws Fault unless `slices` together hold each element of `whole` exactly once.
void require_partition(const TensorPattern& whole, std::span<const TensorPattern> slices);

}  // namespace shardkit::models
