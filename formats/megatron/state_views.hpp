/// Making each parameter's state out of the arrays that Megatron stored, as views that move no
/// data.
#pragma once

#include "formats/megatron/placement.hpp"

namespace shardkit::megatron {

/// The key that `fully_reshardable` gives one slot of a weight's state.
[[nodiscard]] std::string key_of_state(std::string_view slot, std::string_view weight_key);

/// States that each weight is its master weight, rounded, so that the values can prove the views.
void pair_masters_with_weights(StateDictBuilder& builder, bool may_lag);

struct StateOfBuckets {
  std::vector<Entry> entries;
  std::vector<Entry> padding;  ///< A tensor for each stored chunk that lies between parameters.
};

/// Adds only views to `builder`, whose entries the arguments point to.
[[nodiscard]] StateOfBuckets view_buckets(StateDictBuilder& builder, std::vector<Spot> spots);

/// `blocks` is how `fully_sharded_model_space` stores one slot of `weight`: a grid that cuts the
/// weight into equal blocks, and a last dim on which each block is flattened. Returns that slot in
/// the weight's shape. Throws Error if the shapes do not fit each other.
[[nodiscard]] Entry view_blocks(StateDictBuilder& builder, const Entry& blocks, const Entry& weight,
                                std::string_view slot);

}  // namespace shardkit::megatron
