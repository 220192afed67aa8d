#include "lib/read/side_files.hpp"

#include "lib/base/text.hpp"
#include "lib/io/inputs.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {
namespace {

void collect_files(const std::function<bool(const std::string&)>& wanted, const Folder& folder,
                   const std::string& prefix, int depth, std::vector<DataFile>& found) {
  constexpr int kDeepest = 16;
  if (depth > kDeepest) {
    throw_cannot_run("{} is nested past the limit of {} folders", printable(folder.path()),
                     kDeepest);
  }
  for (const FileInfo& file : folder.listing()) {
    const std::string name = prefix + file.name;
    // A clone's history and a downloader's cache hold the weights once more.
    if (name == ".git" || name == ".cache" || is_staging_or_backup(file.name) ||
        !is_safe_path(name)) {
      continue;
    }
    if (file.is_folder) {
      collect_files(wanted, folder.subfolder(file.name), name + "/", depth + 1, found);
    } else if (wanted(name)) {
      found.push_back({.name = name, .content = folder.open(file.name)});
      if (!found.back().content) {
        throw_cannot_run("{} has vanished", printable(folder.path_of(file.name)));
      }
    }
  }
}

}  // namespace

std::vector<DataFile> list_files(const Origin& origin, FileKind kind) {
  if (!origin.kind_of_file) return {};
  std::vector<DataFile> found;
  collect_files([&](const std::string& name) { return origin.kind_of_file(name) == kind; },
                origin.folder, "", 0, found);
  return found;
}

std::vector<DataFile> list_side_files(const StateDict& state_dict) {
  std::vector<DataFile> found;
  for (const Origin& origin : state_dict.origins()) {
    for (DataFile& file : list_files(origin, FileKind::side)) found.push_back(std::move(file));
  }
  return found;
}

}  // namespace shardkit
