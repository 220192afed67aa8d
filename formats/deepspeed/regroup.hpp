/// The flat groups that a job of another size will expect. Each function first lays the parameters
/// out for the old size, and throws Error unless that is how they are stored. So a rule that some
/// version of DeepSpeed does not follow is never applied to its files.
#pragma once

#include <vector>

#include "formats/deepspeed/partitions.hpp"
#include "formats/deepspeed/settings.hpp"

namespace shardkit::deepspeed {

/// For stages 1 and 2. `folder` is the checkpoint's.
[[nodiscard]] std::vector<PackedGroup> repack(const SavedJob& job, const Settings& settings,
                                              const Folder& folder, int world_size);

struct SubGroup {
  std::vector<const Param*> params;
  size_t param_group = 0;
  /// The old sub-group of its first parameter, whose step count it takes.
  size_t ancestor = 0;
};

/// For stage 3. `param_groups` is the optimizer's list of that name.
[[nodiscard]] std::vector<SubGroup> make_sub_groups(const SavedJob& job, const Settings& settings,
                                                    pickle::Value param_groups, int world_size);

}  // namespace shardkit::deepspeed
