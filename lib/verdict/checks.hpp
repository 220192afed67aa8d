/// The checks that give a step its verdict. Those that take a runtime are collective, and their
/// result is whole only on the leader.
#pragma once

#include "lib/inventory/checkpoint.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

struct StepFindings {
  Findings findings;
  int64_t part_count = 0;
  int64_t key_count = 0;
  /// Set if the parts that may hold the weights have no data at all.
  std::optional<Finding> no_weights;
  /// The first of the findings that says a rank's file is missing.
  std::optional<Finding> lost_rank_file;
};

/// Checks every part, and the step as a whole. Throws Error if nothing is wrong with what could be
/// read, and that is too little for a verdict.
[[nodiscard]] StepFindings check_step(const Checkpoint& checkpoint, const ValidateOptions& options,
                                      const Runtime& runtime);

/// What one part shows by itself at that level, with files named as in its own folder. A part that
/// could not be read gets an `unread` warning.
[[nodiscard]] Findings check_part(const PartView& part, ValidationLevel level,
                                  const Runtime& runtime);

/// Adds what the names in the step show: pieces and per-rank files that their numbering shows to be
/// missing, files that lack a companion, empty parts, and a pointer that leads nowhere.
void check_files(const Inventory& step, StepFindings& result);

/// Reports the file if it is JSON that no part's reader has parsed, and does not parse.
void check_json_file(const Inventory& step, const StepFile& file, Findings& findings);

/// Adds what would keep `state_dict` from loading into the job that saved `reference`. `findings`
/// has those of its index. Throws Error if the reference cannot be read.
void check_against(const StateDict& state_dict, const StateDict& reference, bool allow_partial,
                   const Runtime& runtime, Findings& findings);

/// Whether the state dict has no keys, or tensors of which none has any data.
[[nodiscard]] bool holds_no_data(const StateDict& state_dict);

}  // namespace shardkit
