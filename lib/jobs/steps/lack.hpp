/// What a step lacks, as the earlier steps of its run show.
#pragma once

#include <functional>
#include <optional>

#include "lib/jobs/steps/step.hpp"

namespace shardkit {

/// A part of `sound`, an earlier step, whose folder `step` has left empty.
[[nodiscard]] std::optional<Finding> find_empty_part(const Step& step, const Step& sound);

/// A part, a kind of file in a part, or a last-written file that `sound` has and `step` has not.
/// People export into a step, so a part that no job resumes from counts only if the step just
/// before has it too. `open_previous` gives that step, or nothing if it cannot be opened.
[[nodiscard]] std::optional<Finding> find_lack(
    const Step& step, const Step& sound, const std::function<std::optional<Step>()>& open_previous);

/// Whether all that `step` has so far are files that `sound` has too, such as its config.
[[nodiscard]] bool is_start_of(const Step& step, const Step& sound);

}  // namespace shardkit
