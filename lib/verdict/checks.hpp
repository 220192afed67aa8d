/// The checks that give a step its verdict. Those that take a runtime are collective, and their
/// result is whole only on the leader.
#pragma once

#include <set>

#include "lib/inventory/checkpoint.hpp"
#include "lib/read/source.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

struct StepFindings {
  Findings findings;
  int64_t part_count = 0;
  int64_t key_count = 0;
  /// Set if the step has only training state, or if its weights have no data at all.
  std::optional<Finding> no_weights;
  /// What the contents of its parts show, whatever their names suggest.
  bool has_floating_weights = false;
  bool has_optimizer = false;
  std::set<std::string> parts_with_parameters;
};

using Waiver = std::function<bool(const Finding&)>;

/// Checks every part, and the step as a whole. Throws IoError on a failed read, and Error if
/// nothing is wrong with the parts that have a known format, and these are too few for a verdict.
/// An error for which `is_waived` holds becomes a warning, and stops no further check.
[[nodiscard]] StepFindings check_step(const Checkpoint& checkpoint, const ValidateOptions& options,
                                      const Runtime& runtime, const Waiver& is_waived = {});

/// What one part shows by itself at that level, with files named as in its own folder. A part that
/// its reader refused gets an `unread` warning. `begun`, if given, is a source of the shown state
/// dict, and the records that it has checked are not read again.
[[nodiscard]] Findings check_part(const PartView& part, ValidationLevel level,
                                  const Runtime& runtime, Source* begun = nullptr);

/// Adds what the step's list of files shows: all that the next three find, files that lack a
/// companion, empty parts, and a pointer that leads nowhere.
void check_files(const Inventory& step, Findings& findings);

/// Adds the files that the numbers in the names of these parts show to be missing.
void check_numbering(const Inventory& step, std::span<const Part> parts, Findings& findings);

/// Adds the files and folders that a manifest lists and the step lacks.
void check_listed_paths(const Inventory& step, Findings& findings);

/// The files that a framework always saves beside some that the step has, and needs to resume.
[[nodiscard]] std::vector<Finding> find_unmet_requirements(const Inventory& step);

/// Reads each file whose digest a manifest gives, and adds those that have another.
void check_listed_digests(const Inventory& step, const Runtime& runtime, Findings& findings);

/// The files whose digests `manifest` gives, named as from the step.
[[nodiscard]] std::vector<std::string> files_with_digests(const Inventory& step,
                                                          const StepFile& manifest);

/// The SHA-256 of each file. Threads take a file each.
[[nodiscard]] std::vector<std::string> digests_of_files(const Store& store,
                                                        std::span<const std::string> paths,
                                                        const Runtime& runtime);

/// Reports the file if it is JSON that no part's reader has parsed, and does not parse.
void check_json_file(const Inventory& step, const StepFile& file, Findings& findings);

/// Adds what would keep `state_dict` from loading into the job that saved `reference`. `findings`
/// has those of its index. Throws Error if the reference cannot be read.
void check_against(const StateDict& state_dict, const StateDict& reference, bool allow_partial,
                   const Runtime& runtime, Findings& findings);

/// Whether the state dict has no keys, or tensors of which none has any data.
[[nodiscard]] bool holds_no_data(const StateDict& state_dict);

}  // namespace shardkit
