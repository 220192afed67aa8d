/// What a step lacks, as the earlier steps of its run show.
#pragma once

#include <functional>
#include <optional>

#include "lib/inventory/matching.hpp"

namespace shardkit {

/// Gives the step just before the one that is judged, or nothing if that cannot be opened.
using OpenPrevious = std::function<std::optional<Inventory>()>;

/// The parts that only the reference has, where `match` has the reference as B. Another count of
/// per-rank files is a warning, and the rest are `missing-part` errors.
[[nodiscard]] std::vector<Finding> find_missing_parts(const PartMatch& match,
                                                      std::string_view reference_name);

/// A part of `sound`, an earlier step, whose folder `step` has left empty.
[[nodiscard]] std::optional<Finding> find_empty_part(const Inventory& step, const Inventory& sound);

/// The files of `sound` that hold no weights, that a job needs all the same, and that `step` lacks:
/// a model's index and config, the step's own pointer, and what a profile requires. `match` has
/// `step` as A.
[[nodiscard]] std::vector<Finding> find_lost_side_files(const Inventory& step,
                                                        const Inventory& sound,
                                                        const PartMatch& match,
                                                        std::string_view sound_name);

/// A part, a kind of file in a part, or a needed side file that `sound` has and `step` has not.
/// People export into a step and change a job's ranks, so a part that no job resumes from, a config
/// and the last ranks' files count only if the step just before has them too.
[[nodiscard]] std::optional<Finding> find_first_missing(const Inventory& step,
                                                        const Inventory& sound,
                                                        const OpenPrevious& open_previous);

/// Whether all that `step` has so far are files that `sound` has too, such as its config.
[[nodiscard]] bool is_start_of(const Inventory& step, const Inventory& sound);

}  // namespace shardkit
