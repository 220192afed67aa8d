/// A job that adds tokens, or trims the unused ones, changes the rows of its embedding and head.
#pragma once

#include <optional>
#include <span>

#include "formats/models/architecture.hpp"
#include "formats/models/wanted_tensors.hpp"
#include "lib/base/json.hpp"

namespace shardkit::models {

/// Nothing if the config has none.
[[nodiscard]] std::optional<int64_t> vocabulary_size_of(const Json& config);

void set_vocabulary_size(Json& config, int64_t size);

/// If `model` has `tensors` with one other size in the place of `old_size`, and differs from them
/// in no other way, that size.
[[nodiscard]] std::optional<int64_t> find_new_vocabulary_size(const StateDict& model,
                                                              std::span<const NamedTensor> tensors,
                                                              int64_t old_size);

/// Throws Error if a head's bias has kept the old size, as it does when an adapter brings only the
/// grown embedding.
void require_no_bias_for(const StateDict& model, int64_t old_size);

/// The tensors of `model` that have a row for each token, as they are under the config.
[[nodiscard]] std::vector<NamedTensor> tensors_with_token_rows(const StateDict& model,
                                                               const Architecture& architecture);

/// The output's tensors. Each that is only renamed takes the shape that it has in `model`.
[[nodiscard]] std::vector<NamedTensor> with_shapes_of(const StateDict& model,
                                                      const WantedTensors& wanted);

}  // namespace shardkit::models
