/// How a rule writes a tensor: "layers.{layer}.qkv [(group q+k+v head) hidden]".
#pragma once

#include <span>
#include <string>
#include <vector>

namespace shardkit::models {

/// The last term of a sum may be this, for padding of any length.
constexpr std::string_view kPadding = "_";

struct KeyPattern {
  /// The parts between its dots. One in braces is an axis, whose index takes its place.
  std::vector<std::string> steps;

  /// The axis that a step stands for; empty if it is plain text.
  [[nodiscard]] static std::string_view axis_of(std::string_view step);
  [[nodiscard]] std::vector<std::string> axes() const;
};

/// One axis, or several that lie end to end.
using Factor = std::vector<std::string>;

struct Dim {
  std::vector<Factor> factors;  ///< From the outermost to the innermost.
  bool is_padded = false;
};

struct TensorPattern {
  KeyPattern key;
  std::vector<Dim> dims;

  /// Those of its key and of its dims.
  [[nodiscard]] std::vector<std::string> axes() const;
  /// Its one factor of several terms; empty if it has none.
  [[nodiscard]] Factor sum() const;
};

// Each throws Fault.
[[nodiscard]] KeyPattern parse_key(std::string_view text);
[[nodiscard]] TensorPattern parse_tensor(std::string_view text);

/// Throws Fault unless `parts` have each element of `whole` just once.
void require_partition(const TensorPattern& whole, std::span<const TensorPattern> parts);

}  // namespace shardkit::models
