/// The checks of a step that concern no single part.
#pragma once

#include "lib/jobs/steps/step.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {

/// Adds the files that no reader took, pieces and per-rank files that their numbering shows to be
/// missing, files that lack a companion, empty parts, and JSON files that do not parse.
void check_step_shape(const Step& step, Findings& findings);

/// Reports one JSON file that does not parse. It does nothing for a file that is no JSON or is in a
/// part.
void check_json_file(const Step& step, const StepFile& file, Findings& findings);

}  // namespace shardkit
