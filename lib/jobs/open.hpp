#pragma once

#include <span>
#include <string>

#include "lib/jobs/locate.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// One checkpoint with an origin for each location, of which there is at least one. No key may be
/// in two of them.
[[nodiscard]] StateDict read_checkpoint(std::span<const Location> locations,
                                        const Resources& resources);

[[nodiscard]] inline bool names_a_model(const OpenOptions& options) {
  return !options.model.empty() || !options.mapping.empty();
}

/// The checkpoint as the options but the model show it; nothing if they ask for no change.
[[nodiscard]] std::optional<StateDict> apply_key_options(const StateDict& stored,
                                                         const OpenOptions& options);

/// Throws Error unless each key that the options copy is in one of the checkpoints.
void require_copied_keys(std::span<const StateDict* const> stored, const OpenOptions& options);

/// Reads it, and applies the key options and then the model.
[[nodiscard]] StateDict read_selected(const Location& location, const OpenOptions& options,
                                      const Resources& resources);

/// open_checkpoint(), with `runtime` in the place of the options' resources.
[[nodiscard]] StateDict open_at(const std::string& path, const OpenOptions& options,
                                const Runtime& runtime);

}  // namespace shardkit
