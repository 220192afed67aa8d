#include "lib/inventory/inventory.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/agreement.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/links.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/run.hpp"
#include "lib/io/staging_paths.hpp"
#include "lib/io/tree.hpp"

namespace shardkit {
namespace {

using Role = StepFile::Role;

/// The format of a file that is a checkpoint by itself; null for any other file.
const Format* format_of_loose_file(const std::string& name, std::string_view head) {
  const bool is_named_so = registry().names_whole_file(name);
  return registry().best_by([&](const Format& format) {
    const Evidence evidence = format.recognize_file(name, head);
    // Under any other name, a mere zip or pickle may be anything.
    const bool is_sure = is_named_so
                             ? evidence > Evidence::guess
                             : evidence == Evidence::name || format.starts_like_output(head);
    return is_sure ? evidence : Evidence::none;
  });
}

bool looks_like_weights(std::string name) {
  if (frameworks().says(Named::added_suffix, name) != nullptr) name.resize(name.rfind('.'));
  return registry().names_whole_file(name) ||
         frameworks().says(Named::other_weights, name) != nullptr;
}

std::string name_of_folder(const std::string& prefix) {
  return prefix.empty() ? "." : prefix.substr(0, prefix.size() - 1);
}

/// Tells pieces and per-rank files from parts that only happen to have such a name.
void set_kinds(std::vector<Part>& parts) {
  std::map<std::string, int> series_sizes;
  std::map<std::string, int> rank_counts;
  for (const Part& part : parts) {
    ++series_sizes[Name(part.name).series()];
    if (const auto rank = frameworks().rank_of_file(part.name)) ++rank_counts[rank->series];
  }
  const auto is_piece = [](const std::string& name) { return frameworks().is_piece(Name(name)); };
  for (Part& part : parts) {
    const std::optional<RankInName> rank = frameworks().rank_of_file(part.name);
    if (std::ranges::any_of(split(part.name, '/'), is_piece)) {
      if (series_sizes[Name(part.name).series()] > 1) part.kind = PartKind::piece;
    } else if (rank &&
               (rank->rank == 0 || rank_counts[rank->series] > 1 || !part.may_hold_weights())) {
      part.kind = PartKind::per_rank;
    }
  }
}

/// The profiles that fit, the one with the most signs first, since frameworks build on others.
std::vector<const Profile*> recognize_frameworks(const std::vector<StepFile>& files) {
  std::map<std::string, Name> by_series;
  for (const StepFile& file : files) {
    Name name(name_of(file.name));
    by_series.try_emplace(std::string(name.series()), std::move(name));
  }
  std::multimap<int64_t, const Profile*, std::greater<>> by_signs;
  for (const Profile& profile : frameworks().profiles) {
    const int64_t signs = std::ranges::count_if(profile.recognized_by, [&](const auto& pattern) {
      return std::ranges::any_of(by_series,
                                 [&](const auto& one) { return one.second.matches(pattern); });
    });
    if (signs > 0) by_signs.emplace(signs, &profile);
  }
  std::vector<const Profile*> profiles;
  for (const auto& [signs, profile] : by_signs) profiles.push_back(profile);
  return profiles;
}

class Surveyor {
 public:
  Surveyor(const StepLocation& location, Finder& finder, const Runtime& runtime)
      : location_(location),
        finder_(finder),
        runtime_(runtime),
        step_{.path = location.path,
              .found_at = location.outermost ? location.outermost->path : location.path,
              .folder = location.folder,
              .is_one_file = location.is_one_file,
              .run = location.run},
        tree_(list_own_tree(location.folder, &step_.unlisted_links)) {}

  Inventory survey() && {
    for (const FileInfo& file : step_.is_one_file ? step_.folder.listing() : files_in(tree_)) {
      files_[file.name] = {.name = file.name, .size = file.size, .reason = "it is a side file"};
    }
    if (!location_.outermost && !location_.is_surely_a_step) refuse_run();
    if (location_.outermost) add_outermost(*location_.outermost);
    const auto first_of_rest = std::ssize(step_.parts);
    for (const ListedFolder& listed : tree_) {
      if (!is_hidden(listed.prefix)) add_folder_parts(listed);
    }
    add_loose_parts();
    for (const ListedFolder& listed : tree_) look_at_folder(listed);
    look_around();

    for (auto& [name, file] : files_) step_.files.push_back(std::move(file));
    std::stable_sort(step_.parts.begin() + first_of_rest, step_.parts.end(),
                     [](const Part& a, const Part& b) { return natural_less(a.name, b.name); });
    // The one loose file of a folder does not stand for the step if other parts have the weights.
    if (first_of_rest > 0 && step_.parts[0].role == PartRole::training_state &&
        std::ranges::count(step_.parts, PartRole::weights, &Part::role) > 0) {
      step_.found_at = step_.path;
    }
    set_kinds(step_.parts);
    step_.profiles = recognize_frameworks(step_.files);
    return std::move(step_);
  }

 private:
  void refuse_run() const {
    std::vector<std::string> names;
    for (const ListedFolder& listed : tree_) {
      if (is_hidden(listed.prefix)) continue;
      if (finder_.format_of(listed.folder) != nullptr) names.push_back(listed.prefix);
    }
    for (const auto& [name, file] : files_) {
      if (!is_hidden(name) && registry().names_whole_file(name)) names.push_back(name);
    }
    std::vector<std::string> steps = find_steps_among(names);
    if (steps.empty()) return;
    for (std::string& name : steps) name = step_.folder.path_of(name);
    throw_cannot_run("{} holds {} steps; name one of {}, or ask `shardkit latest {}`",
                     printable(step_.path), steps.size(), summarize_keys(steps),
                     printable(parent_of(steps[0])));
  }

  /// Whether the file is there, and has no other role than that of a side file yet.
  [[nodiscard]] bool is_free(const std::string& name) const {
    const auto file = files_.find(name);
    return file != files_.end() && file->second.role == Role::side;
  }

  void give_role(const std::string& name, Role role, const Part* part, std::string reason) {
    if (role == Role::spare || role == Role::unread) warn_unread(name, reason);
    StepFile& file = files_.at(name);
    file.role = role;
    file.part = part != nullptr ? part->name : "";
    file.reason = std::move(reason);
  }

  void claim(Part& part, const std::string& name, Role role = Role::in_part) {
    if (!is_free(name)) return;
    give_role(name, role, &part, describe(part));
    part.files.push_back(name);
    part.bytes += files_.at(name).size;
  }

  static std::string describe(const Part& part) {
    switch (part.role) {
      case PartRole::weights: return "it may hold the weights";
      case PartRole::optimizer: return "it holds an optimizer's state";
      case PartRole::training_state: return "it holds training state";
      case PartRole::further: break;
    }
    return "it is a further checkpoint in the step";
  }

  void warn_unread(const std::string& name, std::string reason) {
    step_.unread.push_back(
        make_finding(Code::unread, {.file = name, .message = std::move(reason)}));
  }

  /// The profiles decide first, and then the part's place among those that have been found.
  [[nodiscard]] PartRole role_of(const Part& part) const {
    if (step_.is_one_file && step_.parts.empty()) return PartRole::weights;
    if (frameworks().says_of_any(Named::optimizer, part.name) != nullptr) {
      return PartRole::optimizer;
    }
    if (frameworks().says_training_state(part.name) != nullptr) return PartRole::training_state;
    if (step_.is_one_file || weights_folders_.empty()) return PartRole::weights;
    if (location_.outermost || weights_folders_.contains(".")) return PartRole::further;
    for (std::string folder = name_of_folder(part.prefix); folder != ".";
         folder = parent_of(folder)) {
      if (weights_folders_.contains(folder)) return PartRole::further;
    }
    return PartRole::weights;
  }

  void add_outermost(Location location) {
    const bool is_at_top = location.folder.path() == step_.folder.path();
    const std::string prefix =
        is_at_top ? "" : location.folder.path().substr(step_.folder.path_of("").size()) + "/";
    Part part{.prefix = prefix, .is_one_file = location.is_single_file()};
    part.name = part.is_one_file ? prefix + location.file : name_of_folder(prefix);
    part.location = std::move(location);
    part.role = role_of(part);
    read_and_claim(part);
    if (part.role == PartRole::weights) weights_folders_.insert(name_of_folder(prefix));
    const std::vector<std::string> names = part.state_dict->origin().part_names;
    step_.parts.push_back(part);
    // A plan file has a part for each that it plans.
    if (!names.empty()) files_.at(part.name).part = step_.parts[0].name = names[0];
    for (size_t position = 1; position < names.size(); ++position) {
      part.name = names[position];
      part.location.part = position;
      part.role = role_of(part);
      read_and_claim(part);
      step_.parts.push_back(part);
    }
  }

  /// The folder's own part, and those that an index among its other files describes.
  void add_folder_parts(const ListedFolder& listed) {
    const std::vector<FileInfo>& listing = listed.folder.listing();
    // An outer part may keep its data in a subfolder, which is then no part by itself.
    const bool is_taken = std::ranges::any_of(listing, [&](const FileInfo& item) {
      return files_.contains(listed.prefix + item.name) && !is_free(listed.prefix + item.name);
    });
    const bool is_outermost = location_.outermost && step_.parts[0].prefix == listed.prefix;
    if (const Format* format =
            is_taken || is_outermost ? nullptr : finder_.format_of(listed.folder)) {
      add_indexed_part({.name = name_of_folder(listed.prefix),
                        .prefix = listed.prefix,
                        .location = {listed.folder.path(), listed.folder, "", format}});
    }
    for (const FileInfo& item : listing) {
      const std::string name = listed.prefix + item.name;
      const Format* format = registry().first_with_role(item.name, FileRole::index);
      if (format == nullptr || !is_free(name) || is_hidden(name)) continue;
      add_indexed_part(
          {.name = name,
           .prefix = listed.prefix,
           .location = {listed.folder.path_of(item.name), listed.folder, item.name, format}});
    }
  }

  void add_indexed_part(Part part) {
    part.role = role_of(part);
    part.refusal = refusal_of([&] { read_and_claim(part); });
    if (part.refusal) {
      part.format = part.location.format->traits().name;
      // Those of its files that can be read one by one are left to become parts.
      for (const FileInfo& item : part.location.folder.listing()) {
        if (!registry().names_whole_file(item.name)) claim(part, part.prefix + item.name);
      }
    }
    if (part.role == PartRole::weights) weights_folders_.insert(name_of_folder(part.prefix));
    if (step_.parts.size() >= kMostPartsKeptOpen) part.state_dict = nullptr;
    step_.parts.push_back(std::move(part));
  }

  /// Reads the part's index, and claims the files that it was read from or points to.
  void read_and_claim(Part& part) {
    // The contents outrank a name such as "train", where nothing else could hold the weights.
    const bool may_be_weights = part.role == PartRole::training_state && step_.is_found_at(part);
    part.state_dict =
        read_part(part.location, may_be_weights ? PartRole::weights : part.role, runtime_);
    const StateDict& state_dict = *part.state_dict;
    const Origin& origin = state_dict.origin();
    if (may_be_weights && std::ranges::any_of(state_dict.entries(), is_floating_weight)) {
      part.role = PartRole::weights;
    }
    part.format = origin.format;
    part.world_size = origin.world_size;
    std::set<std::string> names(origin.index_files.begin(), origin.index_files.end());
    for (uint32_t file = 0; file < state_dict.file_count(); ++file) {
      names.insert(state_dict.file(file).name);
    }
    for (const std::string& name : origin.other_saves) {
      if (!is_free(part.prefix + name)) continue;
      give_role(part.prefix + name, Role::other_save, &part, "it is of another save");
    }
    if (part.is_one_file) names.insert(part.location.file);
    for (const std::string& name : names) {
      pointed_to_.insert(part.prefix + name);
      claim(part, part.prefix + name,
            origin.carried_files.contains(name) ? Role::carried : Role::in_part);
    }
    for (const FileInfo& item : part.location.folder.listing()) {
      if (!part.is_one_file && is_free(part.prefix + item.name)) sort_file_beside(part, item);
    }
  }

  /// Sorts a file in a part's folder that its index does not point to.
  void sort_file_beside(Part& part, const FileInfo& item) {
    const std::string name = part.prefix + item.name;
    if (part.state_dict->origin().other_copies.contains(item.name)) {
      give_role(name, Role::spare, &part,
                "it is another copy of the weights, which their library does not load by default");
    } else if (part.location.format->owns_file(item.name) && !is_a_model(*part.location.format)) {
      // A rank with nothing to save leaves an empty file, and a lost index points to nothing.
      if (item.size == 0 || part.state_dict->incomplete() || !looks_like_weights(item.name)) {
        return claim(part, name);
      }
      give_role(name, Role::spare, &part,
                "the index does not point to it, so it may be left from another save");
    }
  }

  void add_loose_parts() {
    std::vector<Part> candidates;
    for (const ListedFolder& listed : tree_) {
      for (const FileInfo& item : listed.folder.listing()) {
        const std::string name = listed.prefix + item.name;
        // macOS keeps a file's attributes under its name with this prefix.
        if (!is_free(name) || item.name.starts_with("._")) continue;
        candidates.push_back(
            {.name = name,
             .prefix = listed.prefix,
             .location = {listed.folder.path_of(item.name), listed.folder, item.name},
             .is_one_file = true});
      }
    }
    std::vector<std::optional<std::string>> failures(candidates.size());
    parallel_for(candidates.size(),
                 std::max(thread_count(runtime_), step_.folder.requests().in_flight),
                 [&](int, size_t i) { failures[i] = recognize(candidates[i]); });
    runtime_.check_cancelled();
    for (std::optional<std::string>& failure : failures) {
      if (failure && !step_.failed_read) step_.failed_read = std::move(failure);
    }
    for (Part& part : candidates) {
      if (part.location.format != nullptr) {
        part.format = part.location.format->traits().name;
        claim(part, part.name);
        step_.parts.push_back(std::move(part));
      } else if (looks_like_weights(part.name)) {
        give_role(part.name, Role::unread, nullptr,
                  part.refusal.value_or("it is in no format that shardkit reads"));
      }
    }
  }

  /// Gives the candidate a format and a role, if it is a part. Returns why its first bytes could
  /// not be read, since a job that needs only another part can go on without them.
  std::optional<std::string> recognize(Part& candidate) const {
    Location& location = candidate.location;
    std::optional<std::string> failure;
    if (is_hidden(candidate.name)) {
      candidate.refusal = "it is hidden, and so no part of the step";
    } else if (!location.file.ends_with(".json")) {
      try {
        const std::optional<std::string> head =
            step_.folder.store().read_head(location.path, Format::kHeadSize);
        if (head) location.format = format_of_loose_file(location.file, *head);
      } catch (const IoError& error) {
        // A part that cannot be read is still there, and its step does not lack it.
        location.format = registry().first_with_role(location.file, FileRole::whole);
        failure = error.what();
      }
    }
    if (location.format != nullptr) candidate.role = role_of(candidate);
    return failure;
  }

  /// Notes what a folder shows besides its files.
  void look_at_folder(const ListedFolder& listed) {
    if (step_.is_one_file) return;
    const Folder& folder = listed.folder;
    if (folder.listing().empty() && !listed.prefix.empty()) {
      step_.empty_folders.push_back(name_of_folder(listed.prefix));
    }
    for (const std::string& link : folder.store().broken_links(folder.path())) {
      // A part whose index points to it reports the loss itself.
      if (!pointed_to_.contains(listed.prefix + link)) {
        step_.broken_links.push_back(listed.prefix + link);
        warn_unread(listed.prefix + link, "it is a link to nothing");
      }
    }
    for (const FileInfo& item : folder.listing()) {
      if (item.is_folder || frameworks().says(Named::unfinished_mark, item.name) == nullptr) {
        continue;
      }
      step_.cut_short = make_finding(
          Code::missing_metadata,
          {.file = listed.prefix + item.name,
           .message = "the job removes this file when its save has ended, and it has not"});
    }
    // A target that is filled in place gets its entries one at a time, under this mark.
    const std::string mark = fmt::format("{}/commit", kInnerStaging);
    if (std::ranges::count(folder.listing(), kInnerStaging, &FileInfo::name) > 0 &&
        folder.store().stat(folder.path_of(mark))) {
      step_.cut_short = make_finding(
          Code::missing_metadata,
          {.file = listed.prefix + mark,
           .message = "a run of shardkit is still moving its output into this folder, or died "
                      "while it did"});
    }
  }

  /// Warns of the weights that lie around the step, and that a user may take it to cover.
  void look_around() {
    warn_of_other_pieces();
    for (const std::string& name : step_.run ? step_.run->others : std::vector<std::string>()) {
      warn_unread((step_.is_one_file ? "" : "../") + name,
                  "it lies in the run, and is no part of the step that the pointer names");
    }
  }

  /// Nothing in the bytes of a model-parallel piece says that it is not the whole model.
  void warn_of_other_pieces() {
    const bool is_in_piece_folder = frameworks().is_piece(Name(name_of(step_.folder.path())));
    const std::string path = is_in_piece_folder ? step_.folder.path() : step_.path;
    const Name piece(name_of(path));
    if (!frameworks().is_piece(piece)) return;
    for (const FileInfo& item : step_.folder.store().list(parent_of(path))) {
      if (item.name == piece.text() || Name(item.name).series() != piece.series()) continue;
      warn_unread((is_in_piece_folder ? "../" : "") + item.name,
                  "it is another piece of the same model; name their folder to cover them all");
    }
  }

  const StepLocation& location_;
  Finder& finder_;
  const Runtime& runtime_;
  Inventory step_;
  std::vector<ListedFolder> tree_;
  std::map<std::string, StepFile> files_;
  std::set<std::string> weights_folders_;  ///< The folders of the indexed parts with that role.
  std::set<std::string> pointed_to_;       ///< The files that an index names, be they there or not.
};

}  // namespace

Inventory take_inventory(const StepLocation& location, Finder& finder, const Runtime& runtime) {
  return Surveyor(location, finder, runtime).survey();
}

std::shared_ptr<const StateDict> read_part(const Location& location, PartRole role,
                                           const Resources& resources) {
  StateDict state_dict = read_index(location, resources);
  give_roles(state_dict, role == PartRole::optimizer        ? EntryRole::optimizer_state
                         : role == PartRole::training_state ? EntryRole::training_state
                                                            : EntryRole::weight);
  mark_agreements(state_dict);
  return std::make_shared<StateDict>(std::move(state_dict));
}

const StepFile* Inventory::find_file(const std::string& name) const {
  const auto found = std::ranges::lower_bound(files, name, {}, &StepFile::name);
  return found != files.end() && found->name == name ? &*found : nullptr;
}

std::optional<int> Inventory::world_size() const {
  std::optional<int> largest;
  for (const Part& part : parts) largest = std::max(largest, part.world_size);
  return largest;
}

void Inventory::require_all_read() const {
  if (failed_read) throw IoError(*failed_read);
}

bool Inventory::is_needed(std::string_view name) const {
  const Name parsed(name_of(name));
  return std::ranges::any_of(frameworks().profiles, [&](const Profile& profile) {
    const bool applies =
        profile.recognized_by.empty() || std::ranges::count(profiles, &profile) > 0;
    return applies && std::ranges::any_of(profile.needs, [&](const std::string& pattern) {
             return parsed.matches(pattern);
           });
  });
}

bool is_floating_weight(const Entry& entry) {
  return entry.role == EntryRole::weight && is_floating(entry.dtype) && !entry.shape.empty();
}

void Inventory::require_unchanged(const std::string& output) const {
  folder.store().require_unchanged();
  if (is_one_file) return;
  folder.store().forget_listings();
  std::set<std::string> now;
  for (FileInfo& file : files_in(list_own_tree(Folder(folder.shared_store(), folder.path())))) {
    const bool is_output = (folder.path_of(file.name) + "/")
                               .starts_with(output.ends_with('/') ? output : output + "/");
    if (!is_output && find_file(file.name) == nullptr) {
      throw_cannot_run("{} appeared while the step was read; is a job still saving it?",
                       printable(folder.path_of(file.name)));
    }
    now.insert(std::move(file.name));
  }
  for (const StepFile& file : files) {
    if (now.contains(file.name)) continue;
    throw_vanished(folder.path_of(file.name));
  }
}

void place_in_step(const Inventory& step, const Part& part, Finding& finding) {
  if (finding.file) {
    finding.file = part.prefix + *finding.file;
  } else if (!step.is_found_at(part)) {
    finding.file = part.name;
  }
}

std::string summarize_names(std::span<const std::string> names) {
  constexpr size_t kMostPatterns = 24;
  return summarize_keys(names, kMostPatterns);
}

}  // namespace shardkit
