#include "lib/inventory/own_files.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/format/registry.hpp"
#include "lib/io/tree.hpp"

namespace shardkit {
namespace {

bool is_recognized_by(const Profile& profile, const Folder& folder) {
  return std::ranges::any_of(folder.listing(), [&](const FileInfo& file) {
    const Name name(file.name);
    return std::ranges::any_of(profile.recognized_by,
                               [&](const std::string& pattern) { return name.matches(pattern); });
  });
}

/// If the step's path is that of a part: the folders above it, up to the framework's own step.
std::vector<Folder> folders_above(const Inventory& step) {
  const Profile* profile = frameworks().says(Named::inner_part, step.path);
  if (profile == nullptr) return {};
  std::vector<Folder> above{Folder(step.folder.shared_store(), parent_of(step.path))};
  if (is_recognized_by(*profile, above[0])) return above;
  // A step may have such a name too, and the config in its run may be of any of the run's steps.
  if (frameworks().says(Named::step, step.path) != nullptr) return {};
  // A framework may sort its parts into folders, such as "model" and "optimizer".
  if (frameworks().matches_word(WordList::weights, Name(name_of(above[0].path())))) {
    Folder outer(step.folder.shared_store(), parent_of(above[0].path()));
    if (is_recognized_by(*profile, outer)) above.push_back(std::move(outer));
  }
  return above;
}

class OwnFileFinder {
 public:
  OwnFileFinder(const Inventory& step, const Part& part, bool is_for_export)
      : step_(step),
        part_(part.pieces.empty() ? part : *part.pieces[0]),
        is_for_export_(is_for_export) {}

  std::vector<DataFile> find() && {
    if (search_step()) {
      for (const Folder& folder : folders_above(step_)) search(folder, "", list_outside(folder));
    }
    std::vector<DataFile> files;
    for (auto& [name, content] : found_) files.push_back({name, std::move(content)});
    return files;
  }

 private:
  /// Returns false if the search ends inside the step.
  bool search_step() {
    for (std::string prefix = part_.prefix;;
         prefix.resize(prefix.rfind('/', prefix.size() - 2) + 1)) {
      const bool is_home = prefix == part_.prefix && !part_.is_one_file;
      const std::vector<std::string> names = list_inside(prefix, is_home);
      // The files of a pipeline are not those of the models in its subfolders.
      if (!is_home && has_at_top(names, Named::pipeline_index)) return false;
      search(step_.folder, prefix, names, is_home);
      if (prefix.empty()) return true;
    }
  }

  /// The files that the search may take from beneath `prefix`, named as from there.
  [[nodiscard]] std::vector<std::string> list_inside(const std::string& prefix,
                                                     bool is_home) const {
    // The side files in the folder of a part further down belong to that part.
    std::set<std::string> of_parts;
    for (const Part& other : step_.parts) {
      if (is_home || !is_for_export_ || other.prefix.size() <= prefix.size()) continue;
      of_parts.insert(first_name_in(other.prefix.substr(prefix.size())));
    }
    std::vector<std::string> names;
    for (auto file = std::ranges::lower_bound(step_.files, prefix, {}, &StepFile::name);
         file != step_.files.end() && file->name.starts_with(prefix); ++file) {
      const bool is_own = file->part == part_.name && file->role == StepFile::Role::in_part;
      if (is_for_export_ && is_home ? is_own : file->role != StepFile::Role::side) continue;
      std::string name = file->name.substr(prefix.size());
      const std::string first = first_name_in(name);
      if (!of_parts.contains(first) || is_model_folder(first)) names.push_back(std::move(name));
    }
    return names;
  }

  /// The same for a folder that the inventory does not cover, where only names can tell.
  [[nodiscard]] std::vector<std::string> list_outside(const Folder& folder) const {
    const auto enters = [&](const std::string& path) {
      return is_model_folder(first_name_in(path)) ||
             frameworks().says(Named::exported_folder, path) != nullptr;
    };
    std::vector<std::string> names;
    for (FileInfo& file : files_in(list_tree(folder, enters))) {
      if (!registry().names_whole_file(name_of(file.name))) names.push_back(std::move(file.name));
    }
    return names;
  }

  /// `names` are the files beneath `prefix` in `root`.
  void search(const Folder& root, const std::string& prefix, const std::vector<std::string>& names,
              bool is_home = false) {
    std::map<std::string, std::vector<std::string>> by_folder;
    for (const std::string& name : names) {
      const std::string first = first_name_in(name);
      const size_t cut = first != name && is_model_folder(first) ? first.size() + 1 : 0;
      by_folder[name.substr(0, cut)].push_back(name.substr(cut));
    }
    for (const auto& [folder, inside] : by_folder) {
      take(root, prefix + folder, inside, is_home && folder.empty(), is_home || !folder.empty());
    }
  }

  void take(const Folder& root, const std::string& prefix, const std::vector<std::string>& names,
            bool is_home, bool is_of_model) {
    bool has_config = false;
    for (const std::string& name : names) {
      if (name != name_of(name) || frameworks().says(Named::config, name) == nullptr) continue;
      const DataFile config{name, root.open_existing(prefix + name)};
      const bool is_models = registry().models->describes_a_model(config);
      has_config = has_config || is_models;
      // A library that we do not know may have written the config beside the weights.
      if (is_models ? configs_.insert(name).second : is_home) found_[name] = config.content;
    }
    const bool takes_all = is_for_export_ && (is_of_model || has_config);
    if (is_for_export_ && !takes_all && !has_at_top(names, Named::model_file)) return;
    for (const std::string& name : names) {
      const bool is_wanted =
          name == name_of(name)
              ? frameworks().says(Named::config, name) == nullptr
              : takes_all || (is_for_export_ && frameworks().says(Named::exported_folder,
                                                                  parent_of(name)) != nullptr);
      if (is_wanted && !found_.contains(name)) found_[name] = root.open_existing(prefix + name);
    }
  }

  /// A name that a model may give a subfolder of its own counts only in its framework's steps.
  [[nodiscard]] bool is_model_folder(const std::string& name) const {
    const Profile* profile = frameworks().says(Named::model_folder, name);
    return profile != nullptr && (frameworks().says(Named::exported_folder, name) == nullptr ||
                                  std::ranges::count(step_.profiles, profile) > 0);
  }

  static std::string first_name_in(const std::string& path) {
    return path.substr(0, path.find('/'));
  }

  static bool has_at_top(const std::vector<std::string>& names, Named kind) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return name == name_of(name) && frameworks().says(kind, name) != nullptr;
    });
  }

  const Inventory& step_;
  const Part& part_;
  bool is_for_export_;
  std::map<std::string, std::shared_ptr<const Readable>> found_;
  std::set<std::string> configs_;  ///< The names under which a model's config has been found.
};

}  // namespace

std::vector<DataFile> own_files_of(const Inventory& step, const Part& part) {
  return OwnFileFinder(step, part, /*is_for_export=*/false).find();
}

std::vector<DataFile> files_around(const Inventory& step, const Part& part) {
  return OwnFileFinder(step, part, /*is_for_export=*/true).find();
}

}  // namespace shardkit
