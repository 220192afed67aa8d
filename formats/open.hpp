#pragma once

#include "formats/recognize.hpp"
#include "lib/support/runtime.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// open_checkpoint(), with the runtime's system calls and its way to cancel.
[[nodiscard]] Checkpoint open_at(const std::string& path, const OpenOptions& options,
                                 const Runtime& runtime);

/// Two checkpoints that are to be compared. `flat_params` applies to those that have flat
/// parameters, so that one can be held against its own export.
[[nodiscard]] std::pair<Checkpoint, Checkpoint> open_pair(const std::string& a,
                                                          const std::string& b,
                                                          const OpenOptions& options,
                                                          const Runtime& runtime);

/// Their opening_warnings(), without those of options that did match something on one side.
[[nodiscard]] std::vector<Finding> warnings_of_pair(const Checkpoint& a, const Checkpoint& b);

[[nodiscard]] Checkpoint open_found(const Found& found, const OpenOptions& options,
                                    const Resources& resources);

}  // namespace shardkit
