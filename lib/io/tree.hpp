/// The one walk over all that lies beneath a folder.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/io/store.hpp"

namespace shardkit {

struct ListedFolder {
  std::string prefix;  ///< The folder's path beneath the top and a slash; empty for the top.
  Folder folder;
};

/// Each folder comes before those inside it. Leaves out what version control, downloaders, the file
/// system and shardkit itself keep for their own use, and links back to a folder above. Throws
/// Error if any folder cannot be listed. If `enters` is set, it is asked about each subfolder, by
/// its path beneath the top.
[[nodiscard]] std::vector<ListedFolder> list_tree(
    const Folder& top, const std::function<bool(const std::string&)>& enters = {});

/// The files of those folders, under their names beneath the top.
[[nodiscard]] std::vector<FileInfo> files_in(const std::vector<ListedFolder>& tree);

/// Whether any name in the path starts with a dot.
[[nodiscard]] inline bool is_hidden(const std::string& path) {
  return path.starts_with('.') || path.find("/.") != std::string::npos;
}

}  // namespace shardkit
