/// Carrying tensors from one side of a correspondence to the other.
#pragma once

#include <string>

#include "formats/models/accounting.hpp"
#include "formats/models/weights.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

enum class Direction : std::uint8_t { to_hf, from_hf };

/// Adds the tensors of the side that `direction` leads to, under all their names, to `builder`.
/// Those whose sources `fit` has not all found in `source` are passed over. Throws Error if a shape
/// is not the config's, or the copies of a tied weight differ. `accounts` learns what is left out.
void transfer(const StateDict& source, const Correspondence& correspondence, const Fit& fit,
              Direction direction, Accounts& accounts, const Runtime& runtime,
              StateDictBuilder& builder);

/// Throws Error unless every wanted tensor was found. A weight that is left over is a writer's
/// loss, and an Error for any other job. The message starts with `subject`, which says what was
/// tried, and ends with the likely cause of what is missing.
void require_exact_fit(const Fit& fit, const std::string& subject, Accounts& accounts,
                       const std::string& cause = {});

/// Throws Error if several prefixes hold the model.
void require_one_model(const Fit& fit);

/// Starts the state dict that transfer() fills. It shares the storage and the findings of `source`,
/// but drops the side files and the properties that describe only how `source` is stored.
[[nodiscard]] StateDictBuilder start_mapped_state_dict(const StateDict& source,
                                                       std::shared_ptr<const FormatExtras> extras);

/// The same for the weights that `fit` has found or left over, without the findings that concern
/// other entries. Throws DamagedError if the index is wrong about one of them.
[[nodiscard]] StateDictBuilder start_with_weights_of(const StateDict& source, const Fit& fit,
                                                     const Runtime& runtime);

/// Adds each entry under the name of its weight or, if that is taken, under its own key.
void add_under_their_names(std::span<const Weight> weights, StateDictBuilder& builder);

}  // namespace shardkit::models
