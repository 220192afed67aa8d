#pragma once

#include <optional>
#include <span>

#include "lib/copy/copy_plan.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

/// What every format's writer is given to make its CopyPlan from.
struct WriteJob {
  Source& source;
  /// Those of peek_first_headers().
  std::span<const TensorHeader> first_headers;
  std::optional<DType> cast_to;
  Findings& warnings;

  [[nodiscard]] const Checkpoint& checkpoint() const { return source.checkpoint(); }

  [[nodiscard]] const TensorHeader& header(const Entry& entry) const {
    return first_headers[checkpoint().position_of(entry)];
  }

  /// Whether the entry is a tensor that can only be copied record by record.
  [[nodiscard]] bool is_foreign(const Entry& entry) const {
    return !header(entry).foreign_type.empty();
  }

  /// A scalar, such as Adam's step, would stop counting in a narrower type.
  [[nodiscard]] DType dtype(const Entry& entry) const {
    const bool casts = cast_to && entry.is_tensor && is_castable(entry.dtype) &&
                       !entry.shape.empty() && !is_foreign(entry);
    return casts ? *cast_to : entry.dtype;
  }
};

}  // namespace shardkit
