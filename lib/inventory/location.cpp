#include "lib/inventory/location.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/sink.hpp"
#include "lib/io/tree.hpp"
#include "lib/read/previews.hpp"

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

bool may_hold_parts(const FileInfo& item) {
  return item.is_folder && !is_hidden(item.name) && item.name != "lost+found";
}

/// The names that a step may have, if a pointer file holds this tag.
std::vector<std::string> names_of_step(const std::string& tag) {
  std::vector<std::string> names{tag};
  for (const PointerRule& rule : frameworks().pointers) {
    const size_t digits = std::ranges::count(rule.step, '#');
    if (digits == 0) continue;
    const std::string padded = std::string(digits - std::min(digits, tag.size()), '0') + tag;
    names.push_back(std::string(rule.step).replace(rule.step.find('#'), digits, padded));
  }
  return names;
}

/// Asks the store and not the listing, since the step may be newer than that.
std::optional<FileInfo> find_tagged(const Folder& folder, const std::string& tag) {
  // A run may have been moved or copied since a whole path was written, so only its end counts.
  const std::string last_name = name_of(tag);
  if (last_name == "." || !is_safe_path(last_name)) return std::nullopt;
  for (const std::string& name : names_of_step(last_name)) {
    if (std::optional<FileInfo> step = folder.store().stat(folder.path_of(name))) return step;
  }
  return std::nullopt;
}

std::optional<Pointer> read_link(const Folder& folder, const std::string& name) {
  const Store& store = folder.store();
  const std::optional<std::string> target = store.link_target(folder.path_of(name));
  if (!target) return std::nullopt;
  const std::optional<FileInfo> followed = store.stat(folder.path_of(name));
  // A download cache makes a link of every file, and so of a pointer file too.
  const bool leads_to_text =
      followed && !followed->is_folder && !registry().names_whole_file(name_of(*target));
  if (leads_to_text) return std::nullopt;
  Pointer pointer{.name = name, .tag = *target, .is_link = true, .step = followed};
  // A step beside the link goes by its own name; any other is read through the link.
  if (followed && store.are_the_same(folder.path_of(name), folder.path_of(name_of(*target)))) {
    pointer.step->name = name_of(*target);
  }
  return pointer;
}

std::string tag_in_text(const Folder& folder, const std::string& name) {
  constexpr int64_t kLongestTag = 4096;
  const std::string text = folder.store().read_head(folder.path_of(name), kLongestTag).value_or("");
  // Editors and shells put these around the text.
  return std::string(without_outer_blanks(without_byte_order_mark(text)));
}

/// The tag of a pointer that is a small checkpoint. Throws Error if it cannot be read.
std::string tag_in_checkpoint(const Folder& folder, const PointerRule& rule) {
  // The job may replace the file at any time, so it is read once, and no store watches it.
  const std::string path = folder.path_of(rule.file);
  constexpr int64_t kLargest = 16 * kMiB;
  const auto bytes =
      std::make_shared<MemoryBytes>(folder.store().read_head(path, kLargest).value_or(""));
  const Location location{path, Folder::of_one_file(folder.path(), rule.file, bytes), rule.file,
                          registry().first_with_role(rule.file, FileRole::whole)};
  std::optional<std::string> tag;
  if (location.format != nullptr) {
    refusal_of([&] {
      const StateDict state_dict = read_index(location, Resources());
      const bool is_flagged = value_as_text(state_dict, rule.flag, Runtime()) == "True";
      tag = is_flagged ? rule.flag : value_as_text(state_dict, rule.key, Runtime());
    });
  }
  if (tag) return *tag;
  throw_cannot_run(
      "{} should name a step under the key {}, but is damaged or has no such key; "
      "name the step itself, or ask `shardkit latest`",
      printable(path), quote(rule.key));
}

/// The entry that the first of the folder's pointers leads to. Throws Error if it is not there.
const FileInfo& follow(const Folder& folder, const Pointer& pointer) {
  if (pointer.step) return *pointer.step;
  const std::string path = printable(folder.path_of(pointer.name));
  if (pointer.tag.empty()) throw_cannot_run("{} is empty, where it should name a step", path);
  if (pointer.tag.find('\0') != std::string::npos) {
    throw_cannot_run("{} holds zero bytes, as UTF-16 does; save it as UTF-8", path);
  }
  throw_cannot_run("{} names the step {}, which is not there", path,
                   quote(shorten(pointer.tag, 60)));
}

/// The files directly in the folder that hold a job's state, or mark the end of its save.
std::vector<std::string> loose_state_in(const Folder& folder) {
  std::vector<std::string> names;
  for (const FileInfo& item : folder.listing()) {
    if (item.is_folder || frameworks().is_run_file(item.name)) continue;
    const bool is_state = registry().names_whole_file(item.name) ||
                          frameworks().says_training_state(item.name) != nullptr ||
                          frameworks().says(Named::marker, item.name) != nullptr;
    // A link that a trainer keeps to its best step is no state of this one.
    if (is_state && !folder.store().link_target(folder.path_of(item.name))) {
      names.push_back(item.name);
    }
  }
  return names;
}

/// Some trainers save an engine's checkpoint, with its pointer, inside each of their own steps.
/// That pointer has just the one tag, and other state lies beside it or above it.
bool is_inside_a_step(const Folder& folder, const FileInfo& pointed, bool has_state_above) {
  const Name tag(pointed.name);
  const auto is_other_tag = [&](const FileInfo& item) {
    return item.name != pointed.name && Name(item.name).series() == tag.series();
  };
  return pointed.is_folder && std::ranges::none_of(folder.listing(), is_other_tag) &&
         (has_state_above || !loose_state_in(folder).empty());
}

}  // namespace

StateDict read_index(const Location& location, const Resources& resources) {
  StateDictBuilder builder({.path = location.path,
                            .folder = location.folder,
                            .format = std::string(location.format->traits().name),
                            .is_single_file = location.is_single_file()});
  location.format->read(
      builder, {.file = location.file, .threads = thread_count(resources), .part = location.part});
  return std::move(builder).finish();
}

std::vector<Pointer> read_pointers(const Folder& folder) {
  std::vector<Pointer> pointers;
  for (const PointerRule& rule : frameworks().pointers) {
    if (std::ranges::count(pointers, rule.file, &Pointer::name) > 0) continue;
    const bool is_text = rule.key.empty();
    if (std::optional<Pointer> link = is_text ? read_link(folder, rule.file) : std::nullopt) {
      pointers.push_back(std::move(*link));
    } else if (folder.has_file(rule.file)) {
      const std::string tag =
          is_text ? tag_in_text(folder, rule.file) : tag_in_checkpoint(folder, rule);
      pointers.push_back({.name = rule.file, .tag = tag, .step = find_tagged(folder, tag)});
    }
  }
  return pointers;
}

const Format* Finder::format_of(const Folder& folder) {
  if (const auto known = formats_.find(folder.path()); known != formats_.end()) {
    return known->second;
  }
  const Format* format =
      registry().best_by([&](const Format& one) { return one.recognize_folder(folder); });
  if (format == nullptr) {
    format = registry().best_by([&](const Format& one) {
      return one.recognize_contents(folder) ? Evidence::content : Evidence::none;
    });
  }
  return formats_[folder.path()] = format;
}

bool Finder::holds_checkpoint(const Folder& folder, int levels_left) {
  if (format_of(folder) != nullptr || folder.has_file(kLeaseName)) return true;
  return std::ranges::any_of(folder.listing(), [&](const FileInfo& item) {
    if (is_hidden(item.name)) return false;
    if (!item.is_folder) return registry().names_whole_file(item.name);
    return levels_left > 0 && holds_checkpoint(folder.subfolder(item.name), levels_left - 1);
  });
}

/// The part that a file is or belongs to. Throws Error if it is none.
Location Finder::locate_file(const std::shared_ptr<const Store>& store, const std::string& path,
                             const FileInfo& file) {
  const std::string& name = file.name;
  if (const Format* format = registry().first_with_role(name, FileRole::index)) {
    const Folder folder(store, parent_of(path));
    return {folder.path(), folder, name, format};
  }
  if (registry().first_with_role(name, FileRole::member) != nullptr) {
    const Folder folder(store, parent_of(path));
    if (const Format* format = format_of(folder)) {
      // A folder may hold the rank files of several saves, and the name tells which is meant.
      return {folder.path(), folder, format->traits().is_locked_to_ranks ? name : "", format};
    }
  }
  for (const auto& format : registry().formats) {
    if (!format->is_member_by_contents(store, path)) continue;
    const Folder folder(store, parent_of(path));
    return {.path = folder.path(), .folder = folder, .file = name, .format = format.get()};
  }

  const Folder folder(store, parent_of(path), file);
  if (const std::optional<std::string> head = store->read_head(path, Format::kHeadSize)) {
    const Format* format =
        registry().best_by([&](const Format& one) { return one.recognize_file(name, *head); });
    if (format != nullptr) return {.path = path, .folder = folder, .file = name, .format = format};
  }
  throw_cannot_run("{} is no checkpoint in a format that shardkit knows", printable(path));
}

void Finder::find_outermost(const Folder& folder, int levels_left, std::vector<Location>& found) {
  if (const Format* format = format_of(folder)) {
    found.push_back({.path = folder.path(), .folder = folder, .format = format});
    return;
  }
  if (levels_left == 0) return;
  if (const std::vector<Pointer> pointers = read_pointers(folder); !pointers.empty()) {
    const FileInfo& step = follow(folder, pointers[0]);
    if (step.is_folder) return find_outermost(folder.subfolder(step.name), levels_left - 1, found);
    found.push_back(locate_file(folder.shared_store(), folder.path_of(step.name), step));
    return;
  }
  std::vector<std::string> names;
  for (const FileInfo& item : folder.listing()) {
    if (may_hold_parts(item)) names.push_back(item.name);
  }
  for (const Folder& inner : folder.subfolders(names)) {
    find_outermost(inner, levels_left - 1, found);
  }
}

StepLocation Finder::locate_step_of_file(const std::shared_ptr<const Store>& store,
                                         const std::string& path, const FileInfo& file) {
  const Location part = locate_file(store, path, file);
  require_no_lease(part.folder);
  return {.path = part.path,
          .folder = part.folder,
          .is_one_file = part.path == path,
          .outermost = part,
          .is_surely_a_step = true};
}

StepLocation Finder::locate_step_of_folder(const Folder& folder) {
  require_no_lease(folder);
  std::vector<Location> found;
  find_outermost(folder, kLevels, found);
  // Loose files count only where there is nothing else, since schedulers and random states are
  // saved as such files too.
  const bool has_folder_parts = !found.empty();
  for (const FileInfo& item : folder.listing()) {
    const Format* format = registry().first_with_role(item.name, FileRole::whole);
    if (has_folder_parts || item.is_folder || format == nullptr) continue;
    found.push_back({folder.path_of(item.name), folder, item.name, format});
  }
  StepLocation step{.path = folder.path(), .folder = folder};
  if (found.size() != 1) return step;
  require_no_lease(found[0].folder);
  step.outermost = std::move(found[0]);
  return step;
}

/// The names of the run's checkpoints that are neither its steps nor links to them.
std::vector<std::string> Finder::find_others_in_run(const Folder& run, const FileInfo& pointed) {
  const Name step(pointed.name);
  std::vector<std::string> names;
  for (const FileInfo& item : run.listing()) {
    if (is_hidden(item.name) || frameworks().is_run_file(item.name) ||
        Name(item.name).series() == step.series() ||
        run.store().link_target(run.path_of(item.name))) {
      continue;
    }
    try {
      const bool is_checkpoint = item.is_folder ? holds_checkpoint(run.subfolder(item.name))
                                                : registry().names_whole_file(item.name);
      if (is_checkpoint) names.push_back(item.name);
    } catch (const IoError&) {
      // A folder that cannot be listed may hold one too.
      names.push_back(item.name);
    }
  }
  return names;
}

/// The step that the folder points to, if it is a run with a pointer.
std::optional<StepLocation> Finder::locate_pointed_step(
    const Folder& folder, const std::string& prefix, const std::vector<std::string>& state_above) {
  require_no_lease(folder);
  if (format_of(folder) != nullptr) return std::nullopt;
  std::vector<Pointer> pointers = read_pointers(folder);
  if (pointers.empty()) return std::nullopt;
  const FileInfo pointed = follow(folder, pointers[0]);
  if (is_inside_a_step(folder, pointed, !state_above.empty())) return std::nullopt;
  StepLocation step = locate_step_in(folder, pointed);
  step.run = RunAround{folder, prefix, std::move(pointers), find_others_in_run(folder, pointed)};
  step.run->others.insert(step.run->others.end(), state_above.begin(), state_above.end());
  return step;
}

StepLocation Finder::locate_step(const std::shared_ptr<const Store>& store,
                                 const std::string& path) {
  const std::optional<FileInfo> info = store->stat(path);
  if (!info) throw_cannot_run("{}: no such file or folder", path.empty() ? "''" : printable(path));
  if (!info->is_folder) return locate_step_of_file(store, path, *info);

  Folder folder(store, path);
  if (std::optional<StepLocation> pointed = locate_pointed_step(folder, "", {})) return *pointed;
  StepLocation step = locate_step_of_folder(folder);
  if (!step.outermost || step.outermost->path == step.path) return step;

  // The way down to the only part may have led through a run, whose other steps are no parts.
  std::vector<std::string> way = split(step.outermost->path.substr(folder.path_of("").size()), '/');
  way.pop_back();
  std::string prefix;
  std::vector<std::string> state_above;
  std::vector<std::string> all_above;
  for (const std::string& name : way) {
    std::ranges::copy(loose_state_in(folder), std::back_inserter(state_above));
    for (const FileInfo& item : folder.listing()) {
      if (item.name == name) continue;
      all_above.push_back(item.name);
      if (may_hold_parts(item) && holds_checkpoint(folder.subfolder(item.name))) {
        state_above.push_back(item.name);
      }
    }
    for (std::string& file : state_above) file.insert(0, "../");
    for (std::string& file : all_above) file.insert(0, "../");
    folder = folder.subfolder(name);
    prefix += name + "/";
    if (std::optional<StepLocation> pointed = locate_pointed_step(folder, prefix, state_above)) {
      pointed->run.value().above = std::move(all_above);
      return *pointed;
    }
  }
  return step;
}

StepLocation Finder::locate_step_in(const Folder& run, const FileInfo& entry) {
  if (!entry.is_folder) {
    return locate_step_of_file(run.shared_store(), run.path_of(entry.name), entry);
  }
  StepLocation step = locate_step_of_folder(run.subfolder(entry.name));
  step.is_surely_a_step = true;
  return step;
}

}  // namespace shardkit
