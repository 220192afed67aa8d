/// Sorting the files of a step into parts.
#pragma once

#include "lib/jobs/steps/step.hpp"

namespace shardkit {

/// Reads the index of each part that is a folder, to learn which files are its own. The result may
/// have no parts. Throws Error if the main part cannot be read, or if the folder is a run.
[[nodiscard]] Step survey_step(const StepLocation& location, const Runtime& runtime);

/// The same, where the index of the main part has been read already.
[[nodiscard]] Step survey_step(const StepLocation& location, std::shared_ptr<const StateDict> main,
                               const Runtime& runtime);

/// The step whose main part is `main`, which must outlive it: all that lies beneath its folder.
[[nodiscard]] Step step_around(const StateDict& main, const Runtime& runtime);

}  // namespace shardkit
