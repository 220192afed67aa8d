/// Carrying tensors from one side of a correspondence to the other.
#pragma once

#include <string>

#include "formats/models/accounting.hpp"
#include "formats/models/weights.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

enum class Direction : std::uint8_t { to_hf, from_hf };

/// Adds the tensors of the side that `direction` leads to, under all their names, to `builder`.
/// `fit` must have found every tensor of the other side in `source`. Throws Error if a shape is not
/// the config's, or the copies of a tied weight differ. `accounts` learns what is left out.
void transfer(const StateDict& source, const Correspondence& correspondence, const Fit& fit,
              Direction direction, Accounts& accounts, const Runtime& runtime,
              StateDictBuilder& builder);

/// Throws Error unless every wanted tensor was found. A weight that is left over is a writer's
/// loss, and an Error for any other job. The message starts with `subject`, which says what was
/// tried.
void require_exact_fit(const Fit& fit, const std::string& subject, Accounts& accounts);

/// Starts the state dict that transfer() fills. It shares the storage and the findings of `source`,
/// but drops the side files and the properties that describe only how `source` is stored.
[[nodiscard]] StateDictBuilder start_mapped_state_dict(const StateDict& source,
                                                       std::shared_ptr<const FormatExtras> extras);

}  // namespace shardkit::models
