#pragma once

#include <string>

#include "lib/base/runtime.hpp"
#include "lib/jobs/steps/choice.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "shardkit/convert.hpp"

namespace shardkit {

/// Writes one part of the step as `chosen` shows it. `warnings` are passed on before any others.
ConvertReport write_part(const Step& step, const ChosenPart& chosen, Findings warnings,
                         const std::string& target, const ConvertOptions& options,
                         const Runtime& runtime);

/// Collective. convert(), with the team and the system calls of `runtime`.
ConvertReport run_conversion(const StateDict& source, const std::string& target,
                             const ConvertOptions& options, const Runtime& runtime);

}  // namespace shardkit
