/// Changing a state dict's flat parameters by what a --flat-params file says of them. unflatten()
/// and repad() throw Error where the file and the state dict disagree. Neither moves any data.
#pragma once

#include <span>

#include "lib/layout/flat_params.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Replaces the flat parameters and their optimizer state by tensors under the parameters' names.
[[nodiscard]] StateDict unflatten(const StateDict& source, std::span<const FlatUnit> units);

/// Gives the flat parameters and their optimizer state the padding of another world size.
[[nodiscard]] StateDict repad(const StateDict& source, std::span<const FlatUnit> units,
                              int world_size);

/// Whether the entry is a flat parameter, or optimizer state that was joined from the ranks.
[[nodiscard]] bool is_flat(const Entry& entry);

/// How to get a --flat-params file, for messages.
constexpr const char* kFlatParamsHint =
    "pass --flat-params FILE; docs/formats.md has the few lines of Python that make it from the "
    "model";

}  // namespace shardkit
