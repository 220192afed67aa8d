/// What an output may be written over, and who may read it. Each check throws Error.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/io/output_files.hpp"
#include "lib/io/permissions.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// The names of the index and data files that one origin of `source` has.
[[nodiscard]] std::vector<std::string> own_file_names(const StateDict& source, size_t origin);

/// Adds the local files and folders of `source`, so that an output is no more readable than they.
void limit_modes_by(const StateDict& source, ModeLimits& limits);

/// Refuses to let --force replace a file that is no checkpoint. An empty file may be replaced.
void require_checkpoint_file(const Store& store, const std::string& path, const std::string& shown);

/// Whether there is something at `target` that writing `files` there would replace. That needs
/// `force`, and must be nothing but files that the output will hold, and checkpoint data in
/// folders in which the output will have such data too. So a run's other steps are never replaced.
[[nodiscard]] bool must_replace(const std::string& target, const std::string& shown,
                                std::span<const OutputFile> files, bool force);

}  // namespace shardkit
