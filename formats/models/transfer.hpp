/// Carrying tensors from one side of a correspondence to the other.
#pragma once

#include <span>
#include <string>

#include "formats/models/weights.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

enum class Direction : std::uint8_t { to_hf, from_hf };

/// Adds the other side's tensors to `builder`, under all their names. `fit` has found every tensor
/// of this side in `source`. Throws Error if a shape is not the config's, or copies differ.
void transfer(const StateDict& source, const Correspondence& correspondence, const Fit& fit,
              Direction direction, const Runtime& runtime, StateDictBuilder& builder);

/// Throws Error, with `subject` for what was tried, unless all is found and nothing is left over.
void require_whole_fit(const Fit& fit, const std::string& subject);

/// Starts the checkpoint that a model's tensors go into. It has `source`'s warnings, and none of
/// the files and notes that describe that checkpoint.
[[nodiscard]] StateDictBuilder start_model(const StateDict& source,
                                           std::shared_ptr<const FormatExtras> extras);

}  // namespace shardkit::models
