#include "lib/jobs/steps/survey.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/run.hpp"
#include "lib/jobs/steps/tree.hpp"

namespace shardkit {
namespace {

/// The indexes of a few parts are worth keeping, but those of a whole run would fill the memory.
constexpr size_t kMostPartsKeptOpen = 8;

/// The names of the files that a checkpoint was read from or points to, relative to its folder.
std::set<std::string> files_of(const StateDict& state_dict) {
  const std::vector<std::string>& indexes = state_dict.origin().index_files;
  std::set<std::string> names(indexes.begin(), indexes.end());
  for (uint32_t number = 0; number < state_dict.file_count(); ++number) {
    if (state_dict.file(number).origin == 0) names.insert(state_dict.file(number).name);
  }
  return names;
}

/// The format of a file that is a checkpoint by itself; null for any other file.
const Format* format_of_loose_file(const std::string& name, std::string_view head) {
  const bool is_named_so = registry().first_with_role(name, FileRole::whole) != nullptr;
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
  const Conventions& conventions = registry().conventions;
  if (is_named_as(conventions.added_suffixes, name)) name.resize(name.rfind('.'));
  return registry().first_with_role(name, FileRole::whole) != nullptr ||
         is_named_as(conventions.other_weights, name);
}

/// Tells pieces and per-rank files from parts that only happen to have such a name.
void set_kinds(std::vector<Part>& parts) {
  std::map<std::string, int> family_sizes;
  std::map<std::string, int> rank_counts;
  for (const Part& part : parts) {
    ++family_sizes[family_of(part.name)];
    if (const auto rank = find_rank_in_file_name(part.name)) ++rank_counts[rank->family];
  }
  for (Part& part : parts) {
    const std::optional<RankInKey> rank = find_rank_in_file_name(part.name);
    if (std::ranges::any_of(split(part.name, '/'), piece_pattern_of)) {
      if (family_sizes[family_of(part.name)] > 1) part.kind = PartKind::piece;
    } else if (rank && (rank->rank == 0 || rank_counts[rank->family] > 1 ||
                        names_training_state(part.name))) {
      part.kind = PartKind::per_rank;
    }
  }
}

class Surveyor {
 public:
  Surveyor(const StepLocation& location, const Runtime& runtime)
      : location_(location),
        runtime_(runtime),
        step_{.path = location.path,
              .folder = location.folder,
              .is_one_file = location.is_one_file,
              .pointer_file = location.pointer_file} {}

  Step run(std::shared_ptr<const StateDict> main) && {
    FolderTree tree = list_tree(step_.folder, runtime_);
    step_.unread = std::move(tree.unlisted);
    for (const ListedFolder& listed : tree.folders) add_files(listed);
    if (!location_.main && !location_.is_surely_a_step) refuse_run(tree);

    if (main) add_main(std::move(main));
    for (const ListedFolder& listed : tree.folders) {
      if (!is_hidden(listed.prefix)) add_folder_parts(listed);
    }
    add_loose_parts(tree);
    if (step_.is_one_file) {
      pass_over_other_pieces();
    } else {
      pass_over_broken_links(tree);
    }
    for (const std::string& name : location_.others_in_run) {
      step_.unread.push_back(
          {.name = (step_.is_one_file ? "" : "../") + name,
           .reason = "it lies in the run, and is no part of the step that the pointer names"});
    }

    for (const auto& [name, file] : files_) step_.files.push_back(file);
    std::ranges::stable_sort(step_.parts, [](const Part& a, const Part& b) {
      return a.is_main != b.is_main ? a.is_main : natural_less(a.name, b.name);
    });
    set_kinds(step_.parts);
    return std::move(step_);
  }

 private:
  void add_files(const ListedFolder& listed) {
    if (listed.folder.listing().empty() && !listed.prefix.empty()) {
      step_.empty_folders.push_back(listed.prefix.substr(0, listed.prefix.size() - 1));
    }
    for (const FileInfo& item : listed.folder.listing()) {
      const std::string name = listed.prefix + item.name;
      if (!item.is_folder && is_safe_path(name)) files_[name] = {.name = name, .size = item.size};
    }
  }

  void refuse_run(const FolderTree& tree) const {
    std::vector<std::string> names;
    for (const ListedFolder& listed : tree.folders) {
      if (is_hidden(listed.prefix)) continue;
      if (format_of_folder(listed.folder) != nullptr) names.push_back(listed.prefix);
    }
    for (const auto& [name, file] : files_) {
      if (!is_hidden(name) && registry().first_with_role(name, FileRole::whole) != nullptr) {
        names.push_back(name);
      }
    }
    std::vector<std::string> steps = find_steps_among(names);
    if (steps.empty()) return;
    for (std::string& name : steps) name = step_.folder.path_of(name);
    throw_cannot_run("{} holds {} steps; name one of {}, or ask `shardkit latest {}`",
                     printable(step_.path), steps.size(), summarize_keys(steps),
                     printable(parent_of(steps[0])));
  }

  /// Whether the file is there, and nothing has been said of it yet.
  [[nodiscard]] bool is_free(const std::string& name) const {
    const auto file = files_.find(name);
    return file != files_.end() && !file->second.is_in_part && !passed_over_.contains(name);
  }

  void claim(Part& part, const std::string& name) {
    if (!is_free(name)) return;
    StepFile& file = files_.at(name);
    file.is_in_part = true;
    part.files.push_back(name);
    part.bytes += file.size;
  }

  void pass_over(const std::string& name, std::string reason) {
    passed_over_.insert(name);
    step_.unread.push_back(
        {.name = name, .reason = std::move(reason), .is_among_files = files_.contains(name)});
  }

  void add_main(std::shared_ptr<const StateDict> state_dict) {
    const Location& location = *location_.main;
    const bool is_at_top = location.folder.path() == step_.folder.path();
    const std::string prefix =
        is_at_top ? "" : location.folder.path().substr(step_.folder.path_of("").size()) + "/";
    Part part{.prefix = prefix, .location = location, .is_main = true};
    part.is_one_file = !state_dict->origin().kind_of_file;
    part.name = part.is_one_file ? prefix + location.file : folder_name(prefix);
    take_index(part, std::move(state_dict));
    step_.parts.push_back(std::move(part));
  }

  static std::string folder_name(const std::string& prefix) {
    return prefix.empty() ? "." : prefix.substr(0, prefix.size() - 1);
  }

  /// The folder's own checkpoint, and those that an index among its other files describes.
  void add_folder_parts(const ListedFolder& listed) {
    const std::vector<FileInfo>& listing = listed.folder.listing();
    // An outer checkpoint may keep its data in a subfolder, which is then none by itself.
    const bool is_taken = std::ranges::any_of(listing, [&](const FileInfo& item) {
      return !item.is_folder && !is_free(listed.prefix + item.name);
    });
    const Part* main = step_.main();
    const bool is_mains = main != nullptr && main->prefix == listed.prefix;
    if (const Format* format = is_taken || is_mains ? nullptr : format_of_folder(listed.folder)) {
      add_indexed_part(
          {.name = folder_name(listed.prefix),
           .prefix = listed.prefix,
           .location = {.path = listed.folder.path(), .folder = listed.folder, .format = format}});
    }
    for (const FileInfo& item : listing) {
      const std::string name = listed.prefix + item.name;
      const Format* format = registry().first_with_role(item.name, FileRole::index);
      if (format == nullptr || !is_free(name) || is_hidden(name)) continue;
      add_indexed_part({.name = name,
                        .prefix = listed.prefix,
                        .location = {.path = listed.folder.path_of(item.name),
                                     .folder = listed.folder,
                                     .file = item.name,
                                     .format = format}});
    }
  }

  void add_indexed_part(Part part) {
    try {
      take_index(part, std::make_shared<StateDict>(read_checkpoint({&part.location, 1}, runtime_)));
    } catch (const Error& error) {
      runtime_.check_cancelled();
      part.refusal = error.what();
      part.format = part.location.format->traits().name;
      // Those of its files that can be read one by one are left to become parts.
      for (const FileInfo& item : part.location.folder.listing()) {
        if (registry().first_with_role(item.name, FileRole::whole) == nullptr) {
          claim(part, part.prefix + item.name);
        }
      }
    }
    if (!part.is_main && step_.parts.size() >= kMostPartsKeptOpen) part.state_dict = nullptr;
    step_.parts.push_back(std::move(part));
  }

  void take_index(Part& part, std::shared_ptr<const StateDict> state_dict) {
    const Origin& origin = state_dict->origin();
    part.format = origin.format;
    part.world_size = state_dict->world_size();
    if (part.is_one_file) claim(part, part.name);
    for (const std::string& name : files_of(*state_dict)) {
      pointed_to_.insert(part.prefix + name);
      claim(part, part.prefix + name);
    }
    for (const FileInfo& item : part.location.folder.listing()) {
      if (origin.kind_of_file && is_free(part.prefix + item.name)) {
        sort_file_beside(part, *state_dict, item);
      }
    }
    part.state_dict = std::move(state_dict);
  }

  /// For a file in a checkpoint's folder that its index does not point to.
  void sort_file_beside(Part& part, const StateDict& state_dict, const FileInfo& item) {
    const Origin& origin = state_dict.origin();
    const std::string name = part.prefix + item.name;
    const FileKind kind = origin.kind_of_file(item.name);
    if (kind == FileKind::other_weights) {
      pass_over(name,
                "it is another copy of the weights, which their library does not load by default");
    } else if (kind == FileKind::own) {
      // A rank with nothing to save leaves an empty file, and a lost index points to nothing.
      const bool is_stray =
          item.size > 0 && !state_dict.incomplete() && looks_like_weights(item.name);
      if (is_stray) {
        pass_over(name, "the index does not point to it, so it may be left from another save");
      } else {
        claim(part, name);
      }
    }
  }

  void add_loose_parts(const FolderTree& tree) {
    std::vector<Part> candidates;
    for (const ListedFolder& listed : tree.folders) {
      const bool is_in_a_part = std::ranges::any_of(step_.parts, [&](const Part& part) {
        return !part.is_one_file && listed.prefix.starts_with(part.prefix);
      });
      for (const FileInfo& item : listed.folder.listing()) {
        const std::string name = listed.prefix + item.name;
        // macOS keeps a file's attributes under its name with this prefix.
        if (!is_free(name) || item.name.starts_with("._")) continue;
        candidates.push_back({.name = name,
                              .prefix = listed.prefix,
                              .location = {.path = listed.folder.path_of(item.name),
                                           .folder = listed.folder,
                                           .file = item.name},
                              .is_one_file = true,
                              .is_side_file = is_in_a_part});
      }
    }
    const bool hides_delay = step_.folder.store().is_remote() && runtime_.threads <= 0;
    parallel_for(candidates.size(), hides_delay ? kRemoteThreads : thread_count(runtime_),
                 [&](int, size_t i) { recognize(candidates[i]); });
    runtime_.check_cancelled();
    for (Part& part : candidates) {
      if (part.location.format != nullptr) {
        part.format = part.location.format->traits().name;
        claim(part, part.name);
        step_.parts.push_back(std::move(part));
      } else if (looks_like_weights(part.name)) {
        pass_over(part.name, part.refusal.value_or("it is in no format that shardkit reads"));
      }
    }
  }

  void pass_over_broken_links(const FolderTree& tree) {
    for (const ListedFolder& listed : tree.folders) {
      for (const std::string& link : step_.folder.store().broken_links(listed.folder.path())) {
        // A part whose index points to it reports the loss itself.
        if (!pointed_to_.contains(listed.prefix + link)) {
          pass_over(listed.prefix + link, "it is a link to nothing");
        }
      }
    }
  }

  /// If the step is one piece of a model, lists the other pieces as unread. Nothing in the piece's
  /// own bytes says that it is not the whole model.
  void pass_over_other_pieces() {
    const bool is_in_piece_folder = piece_pattern_of(name_of(step_.folder.path())) != nullptr;
    const std::string piece = is_in_piece_folder ? step_.folder.path() : step_.path;
    const std::string name = name_of(piece);
    if (piece_pattern_of(name) == nullptr) return;
    for (const FileInfo& item : step_.folder.store().list(parent_of(piece))) {
      if (item.name == name || family_of(item.name) != family_of(name)) continue;
      pass_over((is_in_piece_folder ? "../" : "") + item.name,
                "it is another piece of the same model; name their folder to cover them all");
    }
  }

  /// Gives the candidate a format, if it is a part.
  void recognize(Part& candidate) const {
    Location& location = candidate.location;
    if (is_hidden(candidate.name)) {
      candidate.refusal = "it is hidden, and so no part of the step";
    } else if (!location.file.ends_with(".json")) {
      try {
        const std::optional<std::string> head =
            step_.folder.store().glance(location.path, Format::kHeadSize);
        if (head) location.format = format_of_loose_file(location.file, *head);
      } catch (const Error& error) {
        // A part that cannot be read is still there, and its step does not lack it.
        location.format = registry().first_with_role(location.file, FileRole::whole);
        candidate.refusal = error.what();
      }
    }
  }

  const StepLocation& location_;
  const Runtime& runtime_;
  Step step_;
  std::map<std::string, StepFile> files_;
  std::set<std::string> passed_over_;
  std::set<std::string> pointed_to_;  ///< By some index, whether or not they are there.
};

}  // namespace

Step survey_step(const StepLocation& location, const Runtime& runtime) {
  std::shared_ptr<const StateDict> main;
  if (location.main) {
    main = std::make_shared<StateDict>(read_checkpoint({&*location.main, 1}, runtime));
  }
  return survey_step(location, std::move(main), runtime);
}

Step survey_step(const StepLocation& location, std::shared_ptr<const StateDict> main,
                 const Runtime& runtime) {
  return Surveyor(location, runtime).run(std::move(main));
}

Step step_around(const StateDict& main, const Runtime& runtime) {
  const Origin& origin = main.origin();
  StepLocation location{
      .path = origin.path, .folder = origin.folder, .is_one_file = !origin.kind_of_file};
  location.main = {
      .path = origin.path, .folder = origin.folder, .format = registry().find(origin.format)};
  if (location.is_one_file) {
    const std::string name = name_of(origin.path);
    const std::shared_ptr<const Readable> content = origin.folder.open(name);
    location.folder = Folder(origin.folder.shared_store(), origin.folder.path(),
                             {name, content ? content->size() : 0});
    location.main->file = name;
  }
  const std::shared_ptr<const StateDict> borrowed(std::shared_ptr<void>(), &main);
  return survey_step(location, borrowed, runtime);
}

}  // namespace shardkit
