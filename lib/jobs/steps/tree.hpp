#pragma once

#include <string>
#include <vector>

#include "lib/jobs/steps/step.hpp"

namespace shardkit {

struct ListedFolder {
  std::string prefix;  ///< Its name in the step with a slash, or nothing for the step's own.
  Folder folder;
};

struct FolderTree {
  std::vector<ListedFolder> folders;  ///< Each comes before those inside it.
  std::vector<Unread> unlisted;
};

/// Leaves out what version control, downloaders, the file system and shardkit itself keep for their
/// own use.
[[nodiscard]] FolderTree list_tree(const Folder& top, const Runtime& runtime);

}  // namespace shardkit
