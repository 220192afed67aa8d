#include "lib/jobs/target.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/local_store.hpp"
#include "lib/io/paths.hpp"
#include "lib/jobs/open.hpp"
#include "lib/read/side_files.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

/// The files of one save that --force may replace. A file that was merely found beside the shards
/// is among them only if the output has its like. `prefix` is the folder's place in the target.
std::vector<std::string> replaceable_files(const StateDict& old, const std::string& prefix,
                                           std::span<const OutputFile> output) {
  std::set<std::string> written;
  for (const OutputFile& file : output) written.insert(without_digits(file.name));
  std::map<std::string, std::set<std::string>> alike;
  for (const std::string& name : own_file_names(old, 0)) {
    alike[without_digits(prefix + name)].insert(name);
  }
  const auto& kind_of_file = old.origin().kind_of_file;
  std::vector<std::string> files;
  for (const auto& [pattern, names] : alike) {
    // If there are more such files than ranks, they come from several saves, and none is replaced.
    if (std::ssize(names) > old.world_size()) continue;
    for (const std::string& name : names) {
      const bool holds_entries = kind_of_file && kind_of_file(name) == FileKind::own;
      if (holds_entries || written.contains(pattern)) files.push_back(name);
    }
  }
  return files;
}

/// The files of a checkpoint whose names depend on its ranks, and the folders that they lie in.
/// Their names alone need not show that they are checkpoint data.
std::set<std::string> files_locked_to_ranks(const std::string& target, const std::string& inner,
                                            std::span<const OutputFile> output) {
  const std::string prefix = inner == "." ? "" : inner + "/";
  const std::string path = inner == "." ? target : target + "/" + inner;
  if (!fs::is_directory(path)) return {};
  std::set<std::string> names;
  try {
    const Folder folder(make_local_store(system_posix()), path);
    const Location location{.path = path, .folder = folder, .format = format_of_folder(folder)};
    if (location.format == nullptr || !location.format->traits().is_locked_to_ranks) return {};
    const StateDict old = read_checkpoint({&location, 1}, {});
    for (const std::string& file : replaceable_files(old, prefix, output)) {
      for (std::string name = file; name != "."; name = parent_of(name)) {
        names.insert(prefix + name);
      }
    }
  } catch (const Error&) {
    // What cannot be read is not known to be a checkpoint, and so is not replaced.
    return {};
  }
  return names;
}

void require_only_checkpoint(const std::string& target, const std::string& shown,
                             std::span<const OutputFile> files) {
  std::set<std::string> expected;
  std::set<std::string> data_folders{"."};
  for (const OutputFile& file : files) {
    if (registry().owns_file(name_of(file.name))) data_folders.insert(parent_of(file.name));
    for (std::string name = file.name; name != "."; name = parent_of(name)) expected.insert(name);
  }
  std::set<std::string> searched;
  std::set<std::string> of_ranks;
  for (auto walk = fs::recursive_directory_iterator(target); walk != fs::end(walk); ++walk) {
    const fs::directory_entry& item = *walk;
    const std::string name = item.path().lexically_relative(target);
    if (name == kInnerStaging) {
      walk.disable_recursion_pending();
      continue;
    }
    // The iterator's own error would not name the folder that it cannot enter.
    if (item.is_directory() && !item.is_symlink()) static_cast<void>(fs::is_empty(item.path()));
    const bool is_checkpoint_data = !item.is_directory() && registry().owns_file(name_of(name)) &&
                                    data_folders.contains(parent_of(name));
    if (expected.contains(name) || is_checkpoint_data) continue;
    const std::string folder = parent_of(name);
    const bool is_written_to = folder == "." || expected.contains(folder);
    if (is_written_to && searched.insert(folder).second) {
      of_ranks.merge(files_locked_to_ranks(target, folder, files));
    }
    if (!of_ranks.contains(name)) {
      throw_cannot_run(
          "{} holds {}, which is no checkpoint data; --force replaces only checkpoints",
          printable(shown), quote(name));
    }
  }
}

bool overlaps_path(const Site& site, const std::string& source) {
  return path_contains(source, site.target) || path_contains(site.target, source) ||
         path_contains(source, site.staging);
}

[[noreturn]] void throw_overlap(const std::string& shown, const std::string& source) {
  throw_cannot_run("{} overlaps the source {}; write somewhere else", printable(shown),
                   printable(source));
}

bool overlaps_origin(const Site& site, const StateDict& source, size_t number) {
  const std::string& target = site.target;
  const Origin& origin = source.origins()[number];
  if (origin.folder.store().is_remote()) return false;
  if (overlaps_path(site, origin.path)) return true;
  if (!fs::exists(target)) return false;
  // The source may be a folder of links to files that lie in the target.
  std::vector<std::string> names = own_file_names(source, number);
  for (const DataFile& file : list_files(origin, FileKind::side)) names.push_back(file.name);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    const std::string path = origin.folder.path_of(name);
    return fs::exists(path) && path_contains(target, path);
  });
}

}  // namespace

std::vector<std::string> own_file_names(const StateDict& source, size_t origin) {
  std::vector<std::string> names = source.origins()[origin].index_files;
  for (uint32_t number = 0; number < source.file_count(); ++number) {
    const DataFile& file = source.file(number);
    if (file.origin == origin && !file.synthetic && is_safe_path(file.name)) {
      names.push_back(file.name);
    }
  }
  return names;
}

void require_checkpoint_file(const Store& store, const std::string& path,
                             const std::string& shown) {
  const std::optional<std::string> head = store.glance(path, Format::kHeadSize);
  const auto wrote_it = [&](const auto& format) { return format->starts_like_output(*head); };
  if (head && (head->empty() || std::ranges::any_of(registry().formats, wrote_it))) return;
  throw_cannot_run("{} is no checkpoint; --force replaces only checkpoints", printable(shown));
}

void require_apart(const StateDict& source, const Site& site, const std::string& shown) {
  for (size_t origin = 0; origin < source.origins().size(); ++origin) {
    if (overlaps_origin(site, source, origin)) throw_overlap(shown, source.origins()[origin].path);
    for (const std::string& path : source.origins()[origin].other_sources) {
      if (!is_s3_url(path) && path_contains(site.target, path)) throw_overlap(shown, path);
    }
  }
}

void require_apart(const std::string& source, const Site& site, const std::string& shown) {
  if (overlaps_path(site, source)) throw_overlap(shown, source);
  if (!fs::exists(site.target) || !fs::is_directory(source)) return;
  // The source may be a folder of links to files that lie in the target.
  for (const fs::directory_entry& item :
       fs::recursive_directory_iterator(source, fs::directory_options::skip_permission_denied)) {
    if (item.is_symlink() && path_contains(site.target, item.path())) throw_overlap(shown, source);
  }
}

bool must_replace(const std::string& target, const std::string& shown,
                  std::span<const OutputFile> files, bool force) {
  if (!fs::exists(target)) return false;
  const bool writes_folder = is_folder_output(files);
  if (fs::is_directory(target) != writes_folder) {
    throw_cannot_run("{} is {}, but the output is a {}", printable(shown),
                     writes_folder ? "no folder" : "a folder", writes_folder ? "folder" : "file");
  }
  if (writes_folder && is_vacant(target)) return false;
  if (!force) throw_cannot_run("{} exists; pass --force to replace it", printable(shown));
  if (writes_folder) {
    require_only_checkpoint(target, shown, files);
  } else {
    require_checkpoint_file(*make_local_store(system_posix()), target, shown);
  }
  return true;
}

}  // namespace shardkit
