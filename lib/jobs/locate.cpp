#include "lib/jobs/locate.hpp"

#include <algorithm>

#include "lib/format/registry.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

const Format* format_of_folder(const Folder& folder) {
  return registry().best_by([&](const Format& format) { return format.recognize_folder(folder); });
}

/// The subfolder that a run's pointer file names as its newest step, if it has such a file.
std::optional<Folder> follow_pointer(const Folder& folder) {
  constexpr int64_t kLongestTag = 256;
  const Conventions& conventions = registry().conventions;
  for (const std::string_view pointer : conventions.pointer_files) {
    const std::shared_ptr<const Readable> content = folder.open(pointer);
    if (!content) continue;
    std::string tag = read_head(*content, kLongestTag);
    std::erase_if(tag,
                  [](char letter) { return letter == '\n' || letter == '\r' || letter == ' '; });
    const std::vector<std::string> names = conventions.step_folders(tag);
    for (const FileInfo& item : folder.listing()) {
      if (item.is_folder && std::find(names.begin(), names.end(), item.name) != names.end()) {
        return folder.subfolder(item.name);
      }
    }
    throw_cannot_run("{} names the step {}, which is not there", printable(folder.path_of(pointer)),
                     quote(shorten(tag, 60)));
  }
  return std::nullopt;
}

void search_folder(const Folder& folder, int levels_left, std::vector<Location>& found) {
  if (const Format* format = format_of_folder(folder)) {
    found.push_back({.path = folder.path(), .folder = folder, .format = format});
    return;
  }
  if (levels_left == 0) return;
  if (const std::optional<Folder> step = follow_pointer(folder)) {
    search_folder(*step, levels_left - 1, found);
    return;
  }
  for (const FileInfo& item : folder.listing()) {
    if (item.is_folder && !item.name.starts_with('.')) {
      search_folder(folder.subfolder(item.name), levels_left - 1, found);
    }
  }
}

}  // namespace

Location locate_file(const std::shared_ptr<const Store>& store, const std::string& path,
                     const FileInfo& file) {
  const std::string& name = file.name;
  if (const Format* format = registry().first_with_role(name, FileRole::index)) {
    return {.path = parent_of(path),
            .folder = Folder(store, parent_of(path)),
            .file = name,
            .format = format};
  }
  if (registry().first_with_role(name, FileRole::member) != nullptr) {
    const Folder folder(store, parent_of(path));
    if (const Format* format = format_of_folder(folder))
      return {.path = folder.path(), .folder = folder, .format = format};
  }

  const Folder folder(store, parent_of(path), file);
  if (const std::shared_ptr<const Readable> content = folder.open(name)) {
    const std::string head = read_head(*content, Format::kHeadSize);
    const Format* format =
        registry().best_by([&](const Format& one) { return one.recognize_file(name, head); });
    if (format != nullptr) return {.path = path, .folder = folder, .file = name, .format = format};
  }
  throw_cannot_run("{} is no checkpoint in a format that shardkit knows", printable(path));
}

std::vector<Location> find_checkpoints(const Folder& folder) {
  constexpr int kLevels = 3;
  std::vector<Location> found;
  search_folder(folder, kLevels, found);
  if (!found.empty()) return found;

  // Loose files count only where there is nothing else, since schedulers and random states are
  // saved as such files too.
  for (const FileInfo& item : folder.listing()) {
    const Format* format = registry().first_with_role(item.name, FileRole::whole);
    if (item.is_folder || format == nullptr) continue;
    found.push_back(
        {.path = folder.path_of(item.name), .folder = folder, .file = item.name, .format = format});
  }
  return found;
}

Location locate(const std::shared_ptr<const Store>& store, const std::string& path) {
  const std::optional<FileInfo> info = store->stat(path);
  if (!info) throw_cannot_run("{}: no such file or folder", path.empty() ? "''" : printable(path));
  if (!info->is_folder) return locate_file(store, path, *info);
  std::vector<Location> found = find_checkpoints(Folder(store, path));
  if (found.empty()) throw_cannot_run("{} holds no checkpoint", printable(path));
  if (found.size() == 1) return std::move(found[0]);
  std::vector<std::string> paths;
  for (const Location& one : found) paths.push_back(one.path);
  throw_cannot_run("{} holds {} checkpoints; name one of {}", printable(path), found.size(),
                   summarize_keys(paths));
}

}  // namespace shardkit
