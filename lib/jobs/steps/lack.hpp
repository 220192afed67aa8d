/// What a step lacks, as the earlier steps of its run show.
#pragma once

#include <functional>
#include <optional>

#include "lib/jobs/steps/matching.hpp"
#include "lib/jobs/steps/step.hpp"

namespace shardkit {

/// A part of `sound`, an earlier step, whose folder `step` has left empty.
[[nodiscard]] std::optional<Finding> find_empty_part(const Step& step, const Step& sound);

/// The files of `sound` that hold no weights, that a job needs all the same, and that `step` lacks:
/// a model's index and config, the step's own pointer, and what is written last. `match` has `step`
/// as A.
[[nodiscard]] std::vector<Finding> find_lost_side_files(const Step& step, const Step& sound,
                                                        const PartMatch& match,
                                                        std::string_view sound_name);

/// A part, a kind of file in a part, or a needed side file that `sound` has and `step` has not.
/// People export into a step, so a part that no job resumes from counts only if the step just
/// before has it too. `open_previous` gives that step, or nothing if it cannot be opened.
[[nodiscard]] std::optional<Finding> find_lack(
    const Step& step, const Step& sound, const std::function<std::optional<Step>()>& open_previous);

/// Whether all that `step` has so far are files that `sound` has too, such as its config.
[[nodiscard]] bool is_start_of(const Step& step, const Step& sound);

}  // namespace shardkit
