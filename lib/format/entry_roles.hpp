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

/// Gives a role to each entry that has none yet, so a role outlasts a renaming. `of_part` is
/// `optimizer_state` or `training_state` if the whole part is known to be that.
void give_roles(StateDict& state_dict, EntryRole of_part = EntryRole::weight);

/// The role that the profiles give a tensor for the words of its key alone.
[[nodiscard]] EntryRole role_by_words(std::string_view key);

/// The entry's role, or for a tensor whose key names a rank, the one that its other words suggest.
[[nodiscard]] EntryRole role_apart_from_rank(const Entry& entry);

/// Whether the tensor is a single number, with dims or without, whose name says that it tells how
/// far or how well the job has trained.
[[nodiscard]] bool tells_progress(const Entry& entry);

/// What follows the key's last dot.
[[nodiscard]] inline std::string_view last_name_of(std::string_view key) {
  return key.substr(key.rfind('.') + 1);
}

/// Whether the key's last name is one such as "weight", or one such as "step".
[[nodiscard]] bool ends_like_a_parameter(std::string_view key);
[[nodiscard]] bool ends_like_a_counter(std::string_view key);

/// What comes before the key's last dot. It is empty if the key has none.
[[nodiscard]] inline std::string_view module_of(std::string_view key) {
  const size_t dot = key.rfind('.');
  return key.substr(0, dot == key.npos ? 0 : dot);
}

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
