/// What the reader learns of the job that saved a checkpoint, and the writer needs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit::deepspeed {

struct Param {
  std::string name;
  Shape shape;
  /// The dtype that the job computes in, if the module has the parameter under this name.
  std::optional<DType> working_dtype;

  [[nodiscard]] int64_t size() const { return volume(shape); }
};

/// Parameters that lie in one flat array: an optimizer's group, or under stage 3 a sub-group.
struct FlatGroup {
  std::vector<Param> params;  ///< In the order in which they are stored.
  /// How many elements follow each parameter, for alignment. It may be empty.
  std::vector<int64_t> gaps;
  /// The names of the optimizer's states that have a value for each element.
  std::vector<std::string> states;
  int64_t length_on_rank_0 = 0;
};

struct SavedJob final : FormatExtras {
  int64_t stage = 2;
  int world_size = 1;
  bool is_bf16 = false;
  /// BF16_Optimizer stands in for stage 1's own when gradients are summed in float32.
  bool has_bf16_optimizer = false;
  std::vector<FlatGroup> groups;
  std::vector<Param> frozen;
  /// The module that has the class `fragment_address`, if any file names it.
  std::string fragment_module;
  size_t entry_count = 0;
  /// Why the files cannot be written for other ranks; empty if they can.
  std::string obstacle;

  [[nodiscard]] bool is_stage_3() const { return stage == 3; }
};

}  // namespace shardkit::deepspeed
