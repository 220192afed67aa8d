/// What may be written over, and what may not. Each check throws Error.
#pragma once

#include <span>
#include <string>

#include "lib/io/output_files.hpp"
#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Refuses a target that is, holds or lies in the source, by any link.
void require_apart(const Checkpoint& source, const std::string& target, const std::string& shown);

/// Whether there is something at `target` that writing `files` there would replace. That needs
/// `force`, and must be nothing but checkpoint data and files that the output will hold.
[[nodiscard]] bool must_replace(const std::string& target, const std::string& shown,
                                std::span<const OutputFile> files, bool force);

}  // namespace shardkit
