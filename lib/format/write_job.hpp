#pragma once

#include "lib/copy/copy_plan.hpp"
#include "lib/layout/save_plan.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/read/source.hpp"
#include "shardkit/convert.hpp"

namespace shardkit {

/// What a format's writer is given to make its CopyPlan from.
struct WriteJob {
  /// It has passed check_index(), and has learnt its forms.
  Source& source;
  const ConvertOptions& options;
  const Layout& layout;
  /// For Sharding::any_layout: the source's entries, in their order, with their new boxes and
  /// owners. It takes the place of the layout's holdings, and lasts only until the CopyPlan is
  /// made.
  const SavePlan& save_plan;
  Findings& warnings;

  [[nodiscard]] const StateDict& state_dict() const { return source.state_dict(); }

  /// The dtype that the entry has in the output.
  [[nodiscard]] DType dtype(const Entry& entry) const {
    // A scalar, such as Adam's step, would stop counting in a narrower type.
    const bool casts = options.dtype && entry.is_tensor && is_castable(entry.dtype) &&
                       !entry.shape.empty() && !source.form_of(entry).is_foreign();
    return casts ? *options.dtype : entry.dtype;
  }
};

}  // namespace shardkit
