/// Finding a checkpoint from the path that someone typed.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/format/format.hpp"

namespace shardkit {

/// A checkpoint that has been recognised but not read.
struct Location {
  std::string path;
  Folder folder;
  std::string file;  ///< As ReadRequest::file.
  const Format* format = nullptr;
};

/// The format of the folder's own checkpoint; null if it has none.
[[nodiscard]] const Format* format_of_folder(const Folder& folder);

/// The checkpoint that a file is or belongs to. Throws Error if it is none.
[[nodiscard]] Location locate_file(const std::shared_ptr<const Store>& store,
                                   const std::string& path, const FileInfo& file);

/// Whether any checkpoint, even a single file, lies in the folder or up to three levels beneath it.
[[nodiscard]] bool holds_checkpoint(const Folder& folder, int levels_left = 3);

/// The checkpoints that a folder is, points to, or has up to three levels beneath it.
[[nodiscard]] std::vector<Location> find_checkpoints(const Folder& folder);

}  // namespace shardkit
