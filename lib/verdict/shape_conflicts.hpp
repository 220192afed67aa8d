/// A step states the shape of a parameter twice: in the weight, and in the state that an optimizer
/// keeps under its name. A weight that is the smaller of the two has lost rows or columns. Where
/// files record no whole shapes, nothing else shows that the last rank's shard is gone.
#pragma once

#include <vector>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

class ShapeConflicts {
 public:
  struct KeptPart {
    const Part* part = nullptr;
    PartView view;
    bool has_weights = false;
    bool has_named_state = false;
  };

  /// Call it for each part of the step. It keeps the indexes of kMostPartsKeptOpen parts at most.
  void add_part(const Part& part, const PartView& view);

  /// Adds at most one `shape-conflict` for each part with weights. It is an error where the weights
  /// end as they would without their last ranks, and else a warning.
  void report(Findings& findings) const;

 private:
  std::vector<KeptPart> kept_;
  /// True if a part was not kept. It may hold the model that an optimizer belongs to.
  bool has_unseen_weights_ = false;
  /// True if a part that was not kept holds the optimizer that some weights belong to.
  bool has_unseen_state_ = false;
};

}  // namespace shardkit
