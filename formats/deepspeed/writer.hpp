/// Writes ZeRO's files for another number of ranks.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/deepspeed/partitions.hpp"
#include "formats/pickle/value.hpp"
#include "formats/torch_save/archive_set.hpp"
#include "lib/format/format.hpp"

namespace shardkit::deepspeed {

/// These are Format::plan_write() and Format::plan_boxes(). The output is what the same job would
/// have saved at the layout's world size.
[[nodiscard]] CopyPlan plan_zero(const WriteJob& job);
[[nodiscard]] SavePlan plan_zero_boxes(const WriteJob& job);

/// What the user's ds_config says, as far as a rewrite depends on it.
struct Settings {
  /// False if the job was given the path of its config, and so saved only that.
  bool is_known = false;
  Packing packing;
  double sub_group_size = 1e9;
  std::optional<int64_t> train_batch;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> accumulation_steps;
};

/// Reads the settings. Throws Error on a value that cannot be understood.
[[nodiscard]] Settings read_settings(pickle::Value ds_config);

/// What the job's batch sizes must be, or will become, at another world size.
[[nodiscard]] std::string describe_batch_sizes(const Settings& settings, int old_world_size,
                                               int world_size);

/// The parameters that stage 3 puts into one flat array.
struct SubGroup {
  std::vector<const Param*> params;
  size_t param_group = 0;
  /// The old sub-group of its first parameter, whose step count it takes.
  size_t ancestor = 0;
};

// The next two functions give the flat groups that a job of `world_size` will expect. Each first
// lays the parameters out for the old size, and throws Error unless that is how they are stored. So
// a rule that some version of DeepSpeed does not follow is never applied to its files.

/// Packs the groups of stage 1 or 2. `folder` has the job's files.
[[nodiscard]] std::vector<PackedGroup> repack(const SavedJob& job, const Settings& settings,
                                              const Folder& folder, int world_size);

/// Makes the sub-groups of stage 3. `param_groups` is the optimizer's list of that name.
[[nodiscard]] std::vector<SubGroup> make_sub_groups(const SavedJob& job, const Settings& settings,
                                                    pickle::Value param_groups, int world_size);

/// A file of the output, while its pickle is edited.
struct EditedFile {
  const StateDict& source;
  const SavedJob& job;
  torch_save::ArchiveSet& archives;
  torch_save::Archive& archive;
  int world_size = 1;
  int rank = 0;

  /// The entry for a parameter's `state`, or for its weights if that is empty.
  [[nodiscard]] const Entry& entry(const Param& param, const std::string& state) const;

  /// A tensor like `old` that holds the stretches.
  [[nodiscard]] pickle::Value flat_like(pickle::Value old,
                                        std::vector<torch_save::Stretch> stretches) const;

  /// A tensor like `old` that holds the rank's share of each parameter, as stage 3 cuts them.
  [[nodiscard]] pickle::Value stage_3_partition(pickle::Value old,
                                                std::span<const Param* const> params,
                                                const std::string& state) const;
};

/// Turns the pickle of an old rank's optimizer file into that of the new rank: the first overload
/// for stages 1 and 2, the second for stage 3.
void edit_optimizer_file(const EditedFile& file, std::span<const PackedGroup> groups);
void edit_optimizer_file(const EditedFile& file, std::span<const SubGroup> sub_groups);

}  // namespace shardkit::deepspeed
