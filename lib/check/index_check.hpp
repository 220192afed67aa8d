/// The checks that need only the index and the sizes of the files.
#pragma once

#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Checks that a tensor's chunks tile it: `out-of-bounds`, `overlap`, `gap`. Objects and unusable
/// entries pass.
void check_geometry(const Entry& entry, bool report_gaps, Findings& findings);

/// Reports what opening found, each entry's geometry, and whether each record can be reached.
/// Entries that pass can be read. The inputs of computed records are checked as entries are.
[[nodiscard]] Findings check_index(const StateDict& state_dict, const Resources& resources);

/// As check_index(), but for one entry.
[[nodiscard]] Findings check_entry(const StateDict& state_dict, const Entry& entry);

/// As check_index(), but for the boxes and their owners alone: the data files need not be there.
[[nodiscard]] Findings check_structure(const StateDict& state_dict, const Resources& resources);

/// Whether a finding of the index says that some values are in no entry, which whoever copies or
/// compares the entries must be told.
[[nodiscard]] bool tells_of_missing_values(const Finding& finding);

/// The warnings about the options that the state dict was opened with, and about its version.
/// These concern every command; the others concern only a validation.
[[nodiscard]] std::vector<Finding> opening_warnings(const StateDict& state_dict);

}  // namespace shardkit
