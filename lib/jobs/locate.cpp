#include "lib/jobs/locate.hpp"

#include <algorithm>
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/sink.hpp"
#include "lib/jobs/steps/pointer.hpp"

namespace shardkit {
namespace {

void search_folder(const Folder& folder, int levels_left, std::vector<Location>& found) {
  if (const Format* format = format_of_folder(folder)) {
    found.push_back({.path = folder.path(), .folder = folder, .format = format});
    return;
  }
  if (levels_left == 0) return;
  if (const std::optional<FileInfo> step = follow_pointer(folder)) {
    if (step->is_folder) {
      search_folder(folder.subfolder(step->name), levels_left - 1, found);
    } else {
      found.push_back(locate_file(folder.shared_store(), folder.path_of(step->name), *step));
    }
    return;
  }
  for (const FileInfo& item : folder.listing()) {
    if (item.is_folder && !item.name.starts_with('.')) {
      search_folder(folder.subfolder(item.name), levels_left - 1, found);
    }
  }
}

}  // namespace

const Format* format_of_folder(const Folder& folder) {
  const Format* by_names =
      registry().best_by([&](const Format& format) { return format.recognize_folder(folder); });
  if (by_names != nullptr) return by_names;
  return registry().best_by([&](const Format& format) {
    return format.recognize_contents(folder) ? Evidence::content : Evidence::none;
  });
}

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
    if (const Format* format = format_of_folder(folder)) {
      return {.path = folder.path(), .folder = folder, .format = format};
    }
  }
  for (const auto& format : registry().formats) {
    if (!format->is_member_by_contents(store, path)) continue;
    const Folder folder(store, parent_of(path));
    return {.path = folder.path(), .folder = folder, .format = format.get()};
  }

  const Folder folder(store, parent_of(path), file);
  if (const std::optional<std::string> head = store->glance(path, Format::kHeadSize)) {
    const Format* format =
        registry().best_by([&](const Format& one) { return one.recognize_file(name, *head); });
    if (format != nullptr) return {.path = path, .folder = folder, .file = name, .format = format};
  }
  throw_cannot_run("{} is no checkpoint in a format that shardkit knows", printable(path));
}

bool holds_checkpoint(const Folder& folder, int levels_left) {
  if (format_of_folder(folder) != nullptr || folder.has_file(kLeaseName)) return true;
  return std::ranges::any_of(folder.listing(), [&](const FileInfo& item) {
    if (item.name.starts_with('.')) return false;
    if (!item.is_folder) return registry().first_with_role(item.name, FileRole::whole) != nullptr;
    return levels_left > 0 && holds_checkpoint(folder.subfolder(item.name), levels_left - 1);
  });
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

}  // namespace shardkit
