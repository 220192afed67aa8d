/// Entries that belong to one rank, such as `dataloader.dp_rank_3`. Only their names tell.
#pragma once

#include <span>
#include <vector>

#include "lib/layout/load_plan.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

struct RankInKey {
  std::string family;  ///< The key with `*` for the number.
  int64_t rank = 0;
};

/// Nothing unless the name, which may have slashes, is that of a file which belongs to one rank.
[[nodiscard]] std::optional<RankInKey> find_rank_in_file_name(const std::string& name);

/// By entry: the rank that its key names, if it does.
[[nodiscard]] KeyRanks ranks_in_keys(std::span<const Entry> entries);

/// Warns of each family of per-rank keys in which a rank is missing.
void warn_of_rank_holes(const StateDict& state_dict, Findings& warnings);

/// Warns of the state that no resharding fits to a job of `world_size`, or to another mesh.
void warn_of_resume_blockers(const StateDict& state_dict, int world_size, Findings& warnings);

}  // namespace shardkit
