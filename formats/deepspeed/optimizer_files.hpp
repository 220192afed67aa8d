/// Turning the pickle of an old rank's optimizer file into that of a new one.
#pragma once

#include <span>

#include "formats/deepspeed/regroup.hpp"
#include "formats/torch_save/archive_set.hpp"

namespace shardkit::deepspeed {

/// A file of the output, while its pickle is edited.
struct RankFile {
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

  /// A tensor like `old` that holds the rank's piece of each parameter, as stage 3 cuts them.
  [[nodiscard]] pickle::Value stage_3_pieces(pickle::Value old,
                                             std::span<const Param* const> params,
                                             const std::string& state) const;
};

/// For stages 1 and 2.
void edit_optimizer_file(const RankFile& file, std::span<const PackedGroup> groups);

/// For stage 3.
void edit_optimizer_file(const RankFile& file, std::span<const SubGroup> sub_groups);

}  // namespace shardkit::deepspeed
