/// What each entry is to the job that saved it: from the structure of the state dict where it has
/// one, and else from the words of its key.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "lib/layout/load_plan.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Gives a role to each entry that has none yet, so a role outlasts a renaming. `is_optimizer` says
/// that the whole part is known to be an optimizer's.
void give_roles(StateDict& state_dict, bool is_optimizer);

/// The key of an optimizer's state from "state." on, which names the parameter and then the slot.
/// It is empty for other keys.
[[nodiscard]] std::string_view parameter_and_slot(std::string_view key);

/// Whether the entry is the list of an optimizer's parameters in one of its `param_groups`.
[[nodiscard]] bool lists_parameters(const Entry& entry);

/// For each entry, the rank that its key names, such as 3 for `dataloader.dp_rank_3`.
[[nodiscard]] KeyRanks ranks_in_keys(std::span<const Entry> entries);

/// Warns of each series of per-rank keys in which a rank is missing.
void warn_of_rank_holes(const StateDict& state_dict, Findings& warnings);

}  // namespace shardkit
