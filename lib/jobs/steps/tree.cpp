#include "lib/jobs/steps/tree.hpp"

#include "lib/base/text.hpp"
#include "lib/io/inputs.hpp"

namespace shardkit {
namespace {

bool is_housekeeping(const std::string& name) {
  // A clone's history and a downloader's cache hold the weights once more.
  return name == ".git" || name == ".cache" || name == "lost+found" || !is_safe_path(name) ||
         is_staging_or_backup(name);
}

void list_beneath(const ListedFolder& listed, int levels_left, std::vector<ListedFolder>& folders) {
  if (levels_left == 0) throw_cannot_run("it is nested too deeply, or has a link to itself");
  folders.push_back(listed);
  for (const FileInfo& item : listed.folder.listing()) {
    if (!item.is_folder || is_housekeeping(item.name)) continue;
    list_beneath({listed.prefix + item.name + "/", listed.folder.subfolder(item.name)},
                 levels_left - 1, folders);
  }
}

}  // namespace

FolderTree list_tree(const Folder& top, const Runtime& runtime) {
  constexpr int kDeepest = 16;
  FolderTree tree{.folders = {{"", top}}};
  for (const FileInfo& item : top.listing()) {
    if (!item.is_folder || is_housekeeping(item.name)) continue;
    // One subfolder that cannot be listed must not hide the others.
    try {
      std::vector<ListedFolder> beneath;
      list_beneath({item.name + "/", top.subfolder(item.name)}, kDeepest, beneath);
      tree.folders.insert(tree.folders.end(), beneath.begin(), beneath.end());
    } catch (const Error& error) {
      runtime.check_cancelled();
      tree.unlisted.push_back({.name = item.name, .reason = error.what()});
    }
  }
  return tree;
}

}  // namespace shardkit
