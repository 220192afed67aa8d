#include "lib/io/tree.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/io/staging_paths.hpp"

namespace shardkit {
namespace {

bool is_housekeeping(const std::string& name) {
  // A clone's history and a downloader's cache hold the weights once more.
  return name == ".git" || name == ".cache" || name == "lost+found" || !is_safe_path(name) ||
         is_staging_or_backup(name);
}

/// Whether a subfolder is a link back to a folder that it lies in, and so holds nothing new.
bool leads_back(const ListedFolder& listed, const std::string& name) {
  const Store& store = listed.folder.store();
  const std::string path = listed.folder.path_of(name);
  if (!store.link_target(path)) return false;
  std::string above = listed.folder.path();
  for (int64_t level = std::ranges::count(listed.prefix, '/'); level >= 0; --level) {
    if (store.are_the_same(path, above)) return true;
    above = parent_of(above);
  }
  return false;
}

void list_beneath(const ListedFolder& listed, int levels_left,
                  const std::function<bool(const std::string&)>& enters,
                  std::vector<ListedFolder>& tree) {
  if (levels_left < 0) {
    throw_cannot_run("{} is nested too deeply", printable(listed.folder.path()));
  }
  tree.push_back(listed);
  std::vector<std::string> names;
  for (const FileInfo& item : listed.folder.listing()) {
    if (!item.is_folder || is_housekeeping(item.name) || leads_back(listed, item.name)) continue;
    if (!enters || enters(listed.prefix + item.name)) names.push_back(item.name);
  }
  const std::vector<Folder> folders = listed.folder.subfolders(names);
  for (size_t i = 0; i < names.size(); ++i) {
    list_beneath({listed.prefix + names[i] + "/", folders[i]}, levels_left - 1, enters, tree);
  }
}

}  // namespace

std::vector<ListedFolder> list_tree(const Folder& top,
                                    const std::function<bool(const std::string&)>& enters) {
  constexpr int kDeepest = 16;
  std::vector<ListedFolder> tree;
  list_beneath({"", top}, kDeepest, enters, tree);
  return tree;
}

std::vector<FileInfo> files_in(const std::vector<ListedFolder>& tree) {
  std::vector<FileInfo> files;
  for (const ListedFolder& listed : tree) {
    for (const FileInfo& item : listed.folder.listing()) {
      if (item.is_folder || is_housekeeping(item.name)) continue;
      files.push_back({listed.prefix + item.name, item.size});
    }
  }
  return files;
}

}  // namespace shardkit
