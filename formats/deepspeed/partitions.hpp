/// How ZeRO cuts parameters among ranks. This is arithmetic alone.
#pragma once

#include <span>
#include <vector>

#include "formats/deepspeed/saved_job.hpp"

namespace shardkit::deepspeed {

/// The elements of a parameter, or of a flat group, that one rank holds, and the zeros after them.
struct Share {
  int64_t begin = 0;
  int64_t length = 0;
  int64_t padding = 0;
};

/// Stage 3 cuts every parameter by itself, into equal partitions.
[[nodiscard]] Share stage_3_share(int64_t size, int world_size, int rank);

/// How many of `params`, which are one group's in order, go into each of its sub-groups.
[[nodiscard]] std::vector<size_t> stage_3_sub_groups(std::span<const Param* const> params,
                                                     int world_size, double sub_group_size);

/// Stages 1 and 2 give each partition an even length, so that it starts at a multiple of four
/// bytes.
[[nodiscard]] int64_t partition_length(int64_t group_length, int world_size);

/// The settings that place a group's parameters under stages 1 and 2.
struct Packing {
  bool round_robin = false;
  bool aligned = false;
};

/// Stages 1 and 2 put a group's parameters end to end, and cut the whole into equal partitions.
class PackedGroup {
 public:
  /// The `params` are in the optimizer's order. Throws Error if alignment needs a dtype that is
  /// unknown.
  PackedGroup(std::vector<const Param*> params, int world_size, Packing packing);

  /// A run of one parameter's elements, or of zeros, in a rank's partition.
  struct Fragment {
    const Param* param = nullptr;
    int64_t begin = 0;  ///< In the parameter.
    int64_t start = 0;  ///< In the partition.
    int64_t length = 0;
  };

  [[nodiscard]] std::vector<const Param*> stored_params() const;
  /// How many elements of alignment follow each of stored_params().
  [[nodiscard]] const std::vector<int64_t>& gaps() const { return gaps_; }
  /// The elements at the end of all the partitions that belong to no parameter.
  [[nodiscard]] int64_t padding() const { return partition_length_ * world_size_ - length_; }
  [[nodiscard]] Share share(int rank) const;

  /// All of a rank's partition, without the padding at the end.
  [[nodiscard]] std::vector<Fragment> contents(int rank) const;

  /// What DeepSpeed saves as param_slice_mappings. Unless there are gaps it overlooks the round
  /// robin, and its converters expect just that.
  [[nodiscard]] std::vector<Fragment> slice_mapping(int rank) const;

 private:
  [[nodiscard]] Fragment fragment_in(int rank, const Param* param, int64_t offset) const;

  std::vector<const Param*> params_;
  int world_size_;
  std::vector<size_t> order_;
  std::vector<int64_t> gaps_;
  std::vector<int64_t> offsets_;  ///< In the order of `params_`.
  int64_t length_ = 0;
  int64_t partition_length_ = 0;
};

/// A stored group's parameters in the optimizer's order.
[[nodiscard]] std::vector<const Param*> unpack_order(const FlatGroup& group, int world_size,
                                                     Packing packing);

}  // namespace shardkit::deepspeed
