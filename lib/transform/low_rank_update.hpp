/// Weights to which the product of two thin matrices is added as they are read, as LoRA does.
#pragma once

#include <memory>
#include <optional>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {

/// W + scale * B A. All the tensors have castable dtypes and elements.
///
/// The weights may be a stack of n matrices, with no `lengths`. The factors then have n times the
/// rank: matrix i gets the ith run of A's rows, and every nth column of B from the ith on.
struct LowRankUpdate {
  Entry weights;  ///< [out, in]
  Entry a;        ///< [rank, in]
  Entry b;        ///< [out, rank]
  double scale = 1;
  bool is_transposed = false;  ///< The weights are [in, out].
  /// [out]. The sum's weights for each output are scaled to this Euclidean length, as in DoRA.
  std::optional<Entry> lengths;
};

class FactorCache;

/// Makes the updated tensors of one state dict. They share a small part of the runtime's memory, in
/// which they keep what all the tiles of a tensor need.
class LowRankUpdater {
 public:
  /// `builder` has the storage of the inputs, and must outlive the updater.
  LowRankUpdater(StateDictBuilder& builder, const Runtime& runtime);

  /// Returns an entry as the functions of computed.hpp do. The sum is taken in float32, or in the
  /// weights' float64, and is rounded once to their dtype. Its bits do not depend on how it is
  /// read.
  [[nodiscard]] Entry updated(const LowRankUpdate& update);

 private:
  StateDictBuilder& builder_;
  std::shared_ptr<FactorCache> cache_;
};

}  // namespace shardkit
