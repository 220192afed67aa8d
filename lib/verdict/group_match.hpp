/// set_state_dict() gives a group of the job's optimizer the settings of the loaded group that
/// names one of its parameters. A group that gets none loads without a word, and fails at its first
/// step.
#pragma once

#include "lib/base/runtime.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

#include <map>
#include <string>
#include <vector>

namespace shardkit {

struct ListedGroups {
  /// By the groups' positions. A parameter that is listed by its number has an empty name.
  std::map<int64_t, std::vector<std::string>> names;
  /// A job loads all these groups, and not just those whose keys it asks for.
  bool are_loaded_whole = false;
  bool has_state = false;
};

/// By what the keys of each optimizer start with.
using GroupsOfOptimizers = std::map<std::string, ListedGroups>;

/// Leaves out the lists whose data is not there. Throws DamagedError.
[[nodiscard]] GroupsOfOptimizers read_listed_groups(const StateDict& state_dict,
                                                    const Runtime& runtime);

/// Adds a `group-mismatch` for each group of `wanted` that would not get its settings from
/// `stored`.
void check_groups_match(const GroupsOfOptimizers& stored, const GroupsOfOptimizers& wanted,
                        Findings& findings);

}  // namespace shardkit
