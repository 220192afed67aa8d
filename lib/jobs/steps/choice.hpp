/// Which part of a step a job that takes one checkpoint gets.
#pragma once

#include <memory>

#include "lib/jobs/steps/step.hpp"

namespace shardkit {

struct ChosenPart {
  const Part* part = nullptr;
  std::shared_ptr<const StateDict> state_dict;  ///< As the step's options show it.
};

/// As open_weights().
[[nodiscard]] ChosenPart choose_weights_part(const Step& step, const Runtime& runtime);

/// As find_weights(): both fields are null where no one part has them.
[[nodiscard]] ChosenPart find_weights_part(const Step& step, const Runtime& runtime);

/// For a step that has no main part: throws the Error that asks the user to name one of its parts.
[[noreturn]] void throw_name_one_of(const Step& step);

/// Throws Error if the step has model-parallel pieces.
void refuse_pieces(const Step& step);

}  // namespace shardkit
