#include "lib/write/overwrite.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/inventory.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/staging_paths.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

/// The files of one save that --force may replace. A file that was merely found beside the shards
/// is among them only if the output has its like. `prefix` is the folder's place in the target.
std::vector<std::string> replaceable_files(const StateDict& old, const std::string& prefix,
                                           std::span<const OutputFile> output) {
  std::set<std::string> written;
  for (const OutputFile& file : output) written.insert(Name(file.name).series());
  std::map<std::string, std::set<std::string>> alike;
  for (const std::string& name : own_file_names(old, 0)) {
    alike[Name(prefix + name).series()].insert(name);
  }
  std::vector<std::string> files;
  for (const auto& [pattern, names] : alike) {
    // If there are more such files than ranks, they come from several saves, and none is replaced.
    if (std::ssize(names) > old.world_size()) continue;
    for (const std::string& name : names) {
      const bool holds_entries = !old.origin().carried_files.contains(name);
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
    const Location location{.path = path, .folder = folder, .format = Finder().format_of(folder)};
    if (location.format == nullptr || !location.format->traits().is_locked_to_ranks) return {};
    const std::shared_ptr<const StateDict> old = read_part(location, PartRole::weights, {});
    for (const std::string& file : replaceable_files(*old, prefix, output)) {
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

/// A pointer and its step may replace a pointer and an older step. So the output's files get the
/// names that they would have in the step that the target's pointer leads to.
std::vector<OutputFile> named_as_in_target(const std::string& target,
                                           std::span<const OutputFile> output) {
  std::vector<OutputFile> files(output.begin(), output.end());
  for (const OutputFile& pointer : output) {
    const std::string prefix = pointer.name.substr(0, pointer.name.rfind('/') + 1);
    const std::string run = target + "/" + prefix;
    if (!frameworks().is_pointer(name_of(pointer.name)) || !fs::is_directory(run)) continue;
    const std::vector<Pointer> old = read_pointers(Folder(make_local_store(system_posix()), run));
    if (old.empty() || !old[0].step) continue;
    const Name old_step(old[0].step->name);
    const auto step_of = [&](const OutputFile& file) {
      const std::string top = file.name.starts_with(prefix) ? file.name.substr(prefix.size()) : "";
      const Name step(top.substr(0, top.find('/')));
      return step.series() == old_step.series() ? step.text() : "";
    };
    std::set<std::string> steps{""};
    for (const OutputFile& file : files) steps.insert(step_of(file));
    // An output of several steps stands for no other, lest it replace a whole run.
    if (steps.size() != 2) continue;
    for (OutputFile& file : files) {
      const std::string step = step_of(file);
      if (!step.empty()) file.name.replace(prefix.size(), step.size(), old_step.text());
    }
  }
  return files;
}

void require_only_checkpoint(const std::string& target, const std::string& shown,
                             std::span<const OutputFile> files) {
  std::set<std::string> expected;
  // What lies beside a pointer, such as a run's final model, is no earlier output.
  std::set<std::string> data_folders;
  if (read_pointers(Folder(make_local_store(system_posix()), target)).empty()) data_folders = {"."};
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

void limit_modes_by(const StateDict& source, ModeLimits& limits) {
  for (size_t number = 0; number < source.origins().size(); ++number) {
    const Origin& origin = source.origins()[number];
    if (origin.folder.store().is_remote()) continue;
    std::vector<std::string> files;
    std::set<std::string> folders;
    std::error_code error;
    if (origin.path == origin.folder.path() || fs::is_directory(origin.path, error)) {
      folders.insert(origin.path);
    } else {
      files.push_back(origin.path);
    }
    for (const std::string& name : own_file_names(source, number)) {
      files.push_back(origin.folder.path_of(name));
      for (std::string folder = parent_of(name); folder != "."; folder = parent_of(folder)) {
        folders.insert(origin.folder.path_of(folder));
      }
    }
    limits.add_data_files(files, origin.folder.requests());
    for (const std::string& folder : folders) limits.add_data_folder(folder);
  }
}

void require_checkpoint_file(const Store& store, const std::string& path,
                             const std::string& shown) {
  const std::optional<std::string> head = store.read_head(path, Format::kHeadSize);
  const auto wrote_it = [&](const auto& format) { return format->starts_like_output(*head); };
  if (head && (head->empty() || std::ranges::any_of(registry().formats, wrote_it))) return;
  throw_cannot_run("{} is no checkpoint; --force replaces only checkpoints", printable(shown));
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
    require_only_checkpoint(target, shown, named_as_in_target(target, files));
  } else {
    require_checkpoint_file(*make_local_store(system_posix()), target, shown);
  }
  return true;
}

}  // namespace shardkit
