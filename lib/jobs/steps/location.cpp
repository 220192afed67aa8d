#include "lib/jobs/steps/location.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/sink.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/pointer.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {
namespace {

void require_no_lease(const Folder& folder) {
  if (!folder.has_file(kLeaseName)) return;
  throw DamagedError({make_finding(
      Code::missing_metadata,
      {.file = std::string(kLeaseName),
       .message = fmt::format("{} is unfinished: a run of shardkit is still writing it, or died "
                              "while it did",
                              printable(folder.path()))})});
}

StepLocation locate_step_of_file(const std::shared_ptr<const Store>& store, const std::string& path,
                                 const FileInfo& file) {
  Location main = locate_file(store, path, file);
  require_no_lease(main.folder);
  return {.path = main.path,
          .folder = main.folder,
          .is_one_file = main.path == path,
          .main = main,
          .is_surely_a_step = true};
}

/// Some trainers save an engine's checkpoint, with its pointer, inside each of their own steps.
/// Such a folder has just the one tag, and other state beside it.
bool wraps_its_pointer(const Folder& folder, const FileInfo& pointed) {
  if (!pointed.is_folder) return false;
  bool has_state_beside = false;
  for (const FileInfo& item : folder.listing()) {
    if (item.name == pointed.name) continue;
    if (family_of(item.name) == family_of(pointed.name)) return false;
    const bool is_state = registry().first_with_role(item.name, FileRole::whole) != nullptr ||
                          names_training_state(item.name) ||
                          is_named_as(registry().conventions.last_written_files, item.name);
    // A link that a trainer keeps to its best step is no state of this one.
    if (is_state && !item.is_folder && !folder.store().link_target(folder.path_of(item.name))) {
      has_state_beside = true;
    }
  }
  return has_state_beside;
}

/// The names of the run's checkpoints that are neither its steps nor links to them.
std::vector<std::string> find_others_in_run(const Folder& run, const FileInfo& pointed) {
  std::vector<std::string> names;
  for (const FileInfo& item : run.listing()) {
    const std::string path = run.path_of(item.name);
    if (is_hidden(item.name) || family_of(item.name) == family_of(pointed.name) ||
        run.store().link_target(path)) {
      continue;
    }
    try {
      const bool is_checkpoint =
          item.is_folder ? holds_checkpoint(run.subfolder(item.name))
                         : registry().first_with_role(item.name, FileRole::whole) != nullptr;
      if (is_checkpoint) names.push_back(item.name);
    } catch (const Error&) {
      // A folder that cannot be listed may hold one too.
      names.push_back(item.name);
    }
  }
  return names;
}

/// The step that the folder points to, if it is a run with a pointer.
std::optional<StepLocation> locate_pointed_step(const Folder& folder) {
  require_no_lease(folder);
  if (format_of_folder(folder) != nullptr) return std::nullopt;
  const std::optional<FileInfo> pointed = follow_pointer(folder);
  if (!pointed || wraps_its_pointer(folder, *pointed)) return std::nullopt;
  StepLocation step = locate_step_in(folder, *pointed);
  step.pointer_file = read_pointer(folder).value_or(Pointer()).name;
  step.others_in_run = find_others_in_run(folder, *pointed);
  return step;
}

StepLocation locate_step_of_folder(const Folder& folder) {
  require_no_lease(folder);
  StepLocation step{.path = folder.path(), .folder = folder};
  std::vector<Location> found = find_checkpoints(folder);
  if (found.size() != 1) return step;
  require_no_lease(found[0].folder);
  step.main = std::move(found[0]);
  return step;
}

}  // namespace

StepLocation locate_step(const std::shared_ptr<const Store>& store, const std::string& path) {
  const std::optional<FileInfo> info = store->stat(path);
  if (!info) throw_cannot_run("{}: no such file or folder", path.empty() ? "''" : printable(path));
  if (!info->is_folder) return locate_step_of_file(store, path, *info);

  Folder folder(store, path);
  if (std::optional<StepLocation> pointed = locate_pointed_step(folder)) return *pointed;
  StepLocation step = locate_step_of_folder(folder);
  if (!step.main || step.main->path == step.path) return step;

  // The way down to the only checkpoint may have led through a run, whose other steps are no parts.
  std::vector<std::string> way = split(step.main->path.substr(folder.path_of("").size()), '/');
  way.pop_back();
  for (const std::string& name : way) {
    folder = folder.subfolder(name);
    if (std::optional<StepLocation> pointed = locate_pointed_step(folder)) return *pointed;
  }
  return step;
}

StepLocation locate_step_in(const Folder& run, const FileInfo& entry) {
  if (!entry.is_folder) {
    return locate_step_of_file(run.shared_store(), run.path_of(entry.name), entry);
  }
  StepLocation step = locate_step_of_folder(run.subfolder(entry.name));
  step.is_surely_a_step = true;
  return step;
}

}  // namespace shardkit
