/// How two checkpoints differ.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// Values are equal if |a - b| <= absolute + relative * |b|, or if both are NaN.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct CompareOptions {
  /// Compare contents, whatever the sharding or format, in place of boxes and their owners.
  bool values = false;
  /// Without one, values must be equal to the bit. With one, dtypes may differ too.
  std::optional<Tolerance> tolerance;
};

enum class DifferenceKind : std::uint8_t { added, removed, dtype, shape, layout, values };

struct Difference {
  std::string key;
  DifferenceKind kind = DifferenceKind::values;
  std::string message;  ///< For people; the wording may change.
};

/// Empty if they are equal. A key that only `b` has is `added`.
[[nodiscard]] std::vector<Difference> compare(const Checkpoint& a, const Checkpoint& b,
                                              const CompareOptions& options = {},
                                              const Resources& resources = {});

}  // namespace shardkit
