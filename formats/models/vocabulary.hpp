/// A job that adds tokens, or trims the unused ones, changes the rows of its embedding and head.
#pragma once

#include <optional>
#include <span>

#include "formats/models/correspondence.hpp"
#include "lib/base/json.hpp"

namespace shardkit::models {

/// Nothing if the config has none.
[[nodiscard]] std::optional<int64_t> vocabulary_size_of(const Json& config);

void set_vocabulary_size(Json& config, int64_t size);

/// If `model` has those of the `tensors` that have `old_size` rows with some other number of rows,
/// that number.
[[nodiscard]] std::optional<int64_t> find_new_vocabulary_size(const StateDict& model,
                                                              std::span<const NamedTensor> tensors,
                                                              int64_t old_size);

}  // namespace shardkit::models
