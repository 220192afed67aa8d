/// What the user's ds_config says, as far as a rewrite depends on it.
#pragma once

#include <optional>
#include <string>

#include "formats/deepspeed/partitions.hpp"
#include "formats/pickle/value.hpp"

namespace shardkit::deepspeed {

struct Settings {
  /// False if the job was given the path of its config, and so saved only that.
  bool is_known = false;
  Packing packing;
  double sub_group_size = 1e9;
  std::optional<int64_t> train_batch;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> accumulation_steps;
};

/// Throws Error on a value that cannot be understood.
[[nodiscard]] Settings read_settings(pickle::Value ds_config);

/// What the job's batch sizes must be, or will become, at another world size.
[[nodiscard]] std::string describe_batch_sizes(const Settings& settings, int old_world_size,
                                               int world_size);

}  // namespace shardkit::deepspeed
