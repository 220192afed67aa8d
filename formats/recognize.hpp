/// The one place that tells formats apart, and finds a checkpoint from the path that someone typed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// A checkpoint that has been found but not read.
struct Found {
  std::string path;
  Folder folder;
  std::function<void(Checkpoint&)> read;
};

/// The checkpoint that a file is or belongs to. Throws Error if it is none or is not supported.
[[nodiscard]] Found recognize_file(const std::shared_ptr<const Store>& store,
                                   const std::string& path, const FileInfo& file);

/// The checkpoints that a folder is, points to, or has up to three levels beneath it.
[[nodiscard]] std::vector<Found> find_checkpoints(const Folder& folder);

/// The one checkpoint that `path` means. Throws Error if there is none or there are several.
[[nodiscard]] Found locate(const std::shared_ptr<const Store>& store, const std::string& path);

/// Whether the name alone marks a file as a whole checkpoint.
[[nodiscard]] bool is_checkpoint_file_name(const std::string& name);

/// Whether a file in a folder is the index or the data of a checkpoint in a format that we write.
[[nodiscard]] bool is_checkpoint_part(const std::string& name);

}  // namespace shardkit
