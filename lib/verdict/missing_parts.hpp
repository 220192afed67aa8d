/// What a step lacks that another one has.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "lib/inventory/inventory.hpp"
#include "lib/inventory/matching.hpp"

namespace shardkit {

/// The parts that only the reference has, where `match` has the reference as B. Another count of
/// per-rank files is a warning, and the rest are `missing-part` errors.
[[nodiscard]] std::vector<Finding> find_missing_parts(const PartMatch& match,
                                                      std::string_view reference_name);

/// A kind of file that a part in B has for each rank, and its counterpart in A for none.
[[nodiscard]] std::optional<Finding> find_lost_rank_files(const PartMatch& match,
                                                          std::string_view sound_name);

/// The files of `sound` that hold no weights, that a job needs all the same, and that `step` lacks:
/// a model's index and config, the step's own pointer, and training state. `match` has `step` as A.
[[nodiscard]] std::vector<Finding> find_lost_side_files(const Inventory& step,
                                                        const Inventory& sound,
                                                        const PartMatch& match,
                                                        std::string_view sound_name);

/// The files that show the end of the save of `sound`, and that `step` lacks.
[[nodiscard]] std::vector<Finding> find_lost_markers(const Inventory& step, const Inventory& sound,
                                                     std::string_view sound_name);

/// Whether a file at the top of the step shows that its save has ended.
[[nodiscard]] bool has_end_marker(const Inventory& step);
[[nodiscard]] bool has_end_marker(const Folder& step);

/// Whether the file is in no part, and holds training state by what the profiles say of its name.
[[nodiscard]] bool is_loose_state(const Inventory& step, const StepFile& file);

/// Whether the file or part is, or lies in, something that another job has made of the step.
[[nodiscard]] bool is_by_product(std::string_view path);

/// Whether all that `step` has so far are files that `sound` has too, such as its config.
[[nodiscard]] bool is_start_of(const Inventory& step, const Inventory& sound);

}  // namespace shardkit
