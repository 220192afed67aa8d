/// Applying a model's rules to the names and shapes of its tensors.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/models/correspondence.hpp"
#include "formats/models/saved_names/operations.hpp"
#include "lib/base/json.hpp"

namespace shardkit::models::saved_names {

/// Some of the input's tensors, and all that is made of them.
struct Conversion {
  std::vector<size_t> sources;  ///< Positions in the input.
  std::vector<std::string> names;
  std::vector<Assembly> tensors;  ///< One for each name.
};

/// Each returns the conversions that change something. The other tensors stay as they are, and no
/// two tensors of the result have the same name.
/// Loading throws Error if the tensors need an operation that does more than move elements.
[[nodiscard]] std::vector<Conversion> convert_for_load(const Json& config,
                                                       std::span<const NamedTensor> saved);
[[nodiscard]] std::vector<Conversion> convert_for_save(const Json& config,
                                                       std::span<const NamedTensor> in_memory);

}  // namespace shardkit::models::saved_names
