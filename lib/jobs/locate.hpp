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

/// The checkpoint that a file is or belongs to. Throws Error if it is none.
[[nodiscard]] Location locate_file(const std::shared_ptr<const Store>& store,
                                   const std::string& path, const FileInfo& file);

/// The checkpoints that a folder is, points to, or has up to three levels beneath it.
[[nodiscard]] std::vector<Location> find_checkpoints(const Folder& folder);

/// The one checkpoint that `path` means. Throws Error if there is none or there are several.
[[nodiscard]] Location locate(const std::shared_ptr<const Store>& store, const std::string& path);

}  // namespace shardkit
