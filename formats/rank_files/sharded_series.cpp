#include "formats/rank_files/discovery.hpp"

#include <algorithm>
#include <functional>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

struct Candidate {
  std::string name;
  NamePattern split;
  std::optional<Saver> saver;  ///< Unset if the file is damaged.
  size_t hash_of_keys = 0;     ///< Only the keys of sharded tensors count.
};

using Candidates = std::vector<Candidate>;

Candidate probe_candidate(Prober& prober, const std::string& name) {
  Candidate candidate{.name = name, .split = NamePattern::of(name)};
  if (const Probe* probe = prober.probe(name)) {
    candidate.saver = probe->saver;
    for (const auto& [key, is_sharded] : *probe->keys) {
      if (is_sharded) candidate.hash_of_keys ^= std::hash<std::string>()(key);
    }
  }
  return candidate;
}

Candidates probe_candidates(Prober& prober, const std::vector<std::string>& names) {
  prober.probe_all(names);
  Candidates files;
  for (const std::string& name : names) files.push_back(probe_candidate(prober, name));
  return files;
}

bool has_rank_word(const std::string& name) {
  return std::ranges::any_of(NamePattern::of(name).fields, &NameField::follows_rank_word);
}

/// Whether files of these names may hold shards. The first and the last are tried, since either may
/// be damaged.
bool may_be_sharded_files(Prober& prober, const std::vector<std::string>& names) {
  const std::string& name = names[0];
  if (ends_with_any(name, {".json", ".safetensors", ".txt", ".log"})) return false;
  const bool is_named_so = ends_with_any(name, {".pt", ".pth", ".bin", ".ckpt"});
  if (names.size() == 1 && !is_named_so && !has_rank_word(name)) return false;
  return prober.may_hold_shards(name) || prober.may_hold_shards(names.back());
}

bool varies(const Candidates& files, size_t field) {
  return std::ranges::any_of(files, [&](const Candidate& file) {
    return file.split.fields[field].digits != files[0].split.fields[field].digits;
  });
}

/// Gives field number `index` the role that explains its values, if any does. `first` is the first
/// of the files that can be read.
void explain_field(const Candidates& files, const Candidate& first, size_t index,
                   NameField& field) {
  const auto count_where = [&](const auto& expected) {
    return std::ranges::count_if(files, [&](const Candidate& file) {
      return file.saver && file.split.fields[index].number() == expected(*file.saver);
    });
  };
  const int64_t readable =
      std::ranges::count_if(files, [](const Candidate& file) { return file.saver.has_value(); });
  const Saver& saver = *first.saver;
  if (const std::optional<size_t> axis = field.named_axis(saver.mesh)) {
    const auto coordinate = [&](const Saver& one) {
      return saver.mesh.coordinate_of(one.rank % saver.mesh.world_size())[*axis];
    };
    if (saver.knows_world_size && count_where(coordinate) == readable) {
      field.role = NameField::Role::coordinate;
      field.axis = saver.mesh.names[*axis];
      return;
    }
  }
  const bool is_constant = !varies(files, index);
  if (is_constant && field.follows_world_size_word()) {
    if (field.number() == saver.world_size) field.role = NameField::Role::world_size;
    return;
  }
  if (is_constant && files.size() > 1) return;
  const bool is_called_rank = field.follows_rank_word();
  const bool may_count_otherwise =
      field.follows_step_word() || (is_constant && saver.world_size > 1);
  if (!is_called_rank && readable == 1 && may_count_otherwise) return;
  for (const int64_t start : {0, 1}) {
    const int64_t fitting = count_where([&](const Saver& one) { return one.rank + start; });
    // A number that is called a rank stays one although some files are not what they are called.
    if (fitting == readable || (is_called_rank && !is_constant && 2 * fitting > readable)) {
      field.role = NameField::Role::rank;
      field.first = start;
      return;
    }
  }
}

/// Finds what each number in the names stands for. Returns nothing if no file can be read.
std::optional<NamePattern> explain_names(const Candidates& files) {
  const auto first =
      std::ranges::find_if(files, [](const Candidate& file) { return file.saver.has_value(); });
  if (first == files.end()) return std::nullopt;
  NamePattern pattern = first->split;
  for (size_t index = 0; index < pattern.fields.size(); ++index) {
    explain_field(files, *first, index, pattern.fields[index]);
  }
  // One file cannot show which of its numbers would change, so the likeliest is taken.
  if (files.size() == 1) {
    const bool has_word = has_rank_word(first->name);
    bool is_taken = false;
    for (auto field = pattern.fields.rbegin(); field != pattern.fields.rend(); ++field) {
      if (field->role != NameField::Role::rank || field->follows_rank_word()) continue;
      if (has_word || is_taken) field->role = NameField::Role::constant;
      is_taken = true;
    }
  }
  return pattern;
}

bool tells_ranks_apart(const NamePattern& pattern) {
  return std::ranges::any_of(pattern.fields, [](const NameField& field) {
    return field.role == NameField::Role::rank || field.role == NameField::Role::coordinate;
  });
}

/// A lone file that holds every tensor whole needs no other.
bool stands_alone(const Candidates& files) {
  return files.size() == 1 && files[0].saver && files[0].saver->world_size > 1 &&
         files[0].saver->replica_size == 1;
}

/// A file name without its rank, split into what tells one save from another and the rest.
struct SaveName {
  std::vector<std::string> words;  ///< Such as "model" and "pt".
  std::set<std::string> marks;     ///< Such as "step200", "0012499" or "final".

  friend bool operator<(const SaveName& a, const SaveName& b) {
    return std::tie(a.words, a.marks) < std::tie(b.words, b.marks);
  }
};

/// `explained` has the roles of the name's numbers, if the contents of its group tell them.
SaveName split_save_name(const std::string& name, const std::optional<NamePattern>& explained) {
  SaveName split_name;
  const auto add_words = [&](std::string text) {
    std::ranges::replace_if(text, std::not_fn(is_letter), ' ');
    for (const std::string& word : split(lower_case(text), ' ')) {
      if (word == "final" || word == "last" || word == "latest" || word == "best") {
        split_name.marks.insert(word);
      } else if (!word.empty()) {
        split_name.words.push_back(word);
      }
    }
  };
  const NamePattern pattern = NamePattern::of(name);
  for (size_t i = 0; i < pattern.fields.size(); ++i) {
    const NameField& field = pattern.fields[i];
    add_words(field.before);
    const bool has_role = explained && explained->fields[i].role != NameField::Role::constant;
    if (has_role || field.follows_rank_word() || field.follows_world_size_word()) continue;
    if (field.follows_step_word()) std::erase(split_name.words, field.word());
    split_name.marks.insert((field.follows_step_word() ? field.word() : "") + field.digits);
  }
  add_words(pattern.ending);
  return split_name;
}

/// Whether `file` agrees with `rival` on each mark in which `rival` and `named` differ. It is false
/// if they differ in none.
bool sides_with(const SaveName& file, const SaveName& rival, const SaveName& named) {
  std::vector<std::string> telling;
  std::ranges::set_symmetric_difference(rival.marks, named.marks, std::back_inserter(telling));
  return !telling.empty() && std::ranges::all_of(telling, [&](const std::string& mark) {
    return file.marks.contains(mark) == rival.marks.contains(mark);
  });
}

/// Finds the series of sharded tensors under any names. Only their contents tell each file's rank.
class ShardedSeriesFinder {
 public:
  explicit ShardedSeriesFinder(const Folder& folder) : folder_(folder) {}

  void add_group(const Candidates& files) {
    const std::optional<NamePattern> pattern = explain_names(files);
    if (!pattern) return;
    // A number that is no rank, such as a step's, divides the files into several series.
    std::map<std::string, Candidates> by_other_numbers;
    for (const Candidate& file : files) {
      std::string numbers;
      for (size_t i = 0; i < pattern->fields.size(); ++i) {
        if (pattern->fields[i].role == NameField::Role::constant) {
          numbers += file.split.fields[i].digits + " ";
        }
      }
      by_other_numbers[numbers].push_back(file);
    }
    for (const auto& [numbers, alike] : by_other_numbers) {
      if (!tells_ranks_apart(*pattern) || !add_named(alike)) keep_for_later(alike);
    }
  }

  FileSet finish() && {
    for (const auto& [keys, files] : without_pattern_) add_unnamed(files);
    if (set_.series.empty()) return std::move(set_);
    set_.saving_ranks = set_.world_size();
    if (only_first_replica_saved_) {
      set_.saving_ranks = replica_size_;
      for (FileSeries& series : set_.series) series.names.resize(replica_size_);
    }
    return std::move(set_);
  }

 private:
  void keep_for_later(const Candidates& files) {
    for (const Candidate& file : files) {
      if (file.saver) without_pattern_[file.hash_of_keys].push_back(file);
    }
  }

  /// The first file decides the mesh, since a smaller job overwrites only the first files of a
  /// larger one.
  Mesh mesh_of_job(const Candidates& files) {
    std::optional<Saver> first;
    int largest = 1;
    bool is_known = true;
    for (const Candidate& file : files) {
      if (!file.saver) continue;
      if (!first) first = file.saver;
      largest = std::max(largest, file.saver->world_size);
      is_known = is_known && file.saver->knows_world_size;
    }
    set_.knows_world_size = set_.knows_world_size && is_known;
    return is_known ? first.value().mesh : Mesh{.sizes = {largest}};
  }

  bool add_named(const Candidates& files) {
    const std::optional<NamePattern> pattern = explain_names(files);
    if (!pattern || !tells_ranks_apart(*pattern) || stands_alone(files)) return false;
    const Mesh mesh = mesh_of_job(files);
    FileSeries series{
        .stem = pattern->stem(), .names = pattern->spell_all(mesh), .pattern = pattern};
    if (series.names.empty()) return false;
    const std::set<std::string> names(series.names.begin(), series.names.end());
    for (const Candidate& file : files) {
      if (!names.contains(file.name)) set_.strays.push_back(file.name);
    }
    add(std::move(series), mesh, files);
    return true;
  }

  /// Takes files that have the same sharded keys, and names that do not follow from their ranks.
  void add_unnamed(const Candidates& files) {
    if (files.size() < 2) return;
    const Mesh mesh = mesh_of_job(files);
    FileSeries series{.stem = files[0].split.stem(),
                      .names = std::vector<std::string>(mesh.world_size())};
    for (const Candidate& file : files) {
      const int rank = file.saver.value().rank;
      if (rank >= mesh.world_size() || !series.names[rank].empty()) return;
      series.names[rank] = file.name;
    }
    add(std::move(series), mesh, files);
  }

  void add(FileSeries series, const Mesh& mesh, const Candidates& files) {
    const bool is_first = set_.series.empty();
    if (!is_first && set_.world_size() != mesh.world_size()) {
      throw_cannot_run("{} holds rank files of world sizes {} and {}; name a file of one set",
                       printable(folder_.path()), set_.world_size(), mesh.world_size());
    }
    if (is_first || mesh.sizes.size() > set_.mesh.sizes.size()) set_.mesh = mesh;
    if (is_first) replica_size_ = static_cast<int>(files.size());
    const auto is_in_first_replica = [&](const Candidate& file) {
      return file.saver && file.saver->replica_size == replica_size_ &&
             file.saver->rank < replica_size_;
    };
    only_first_replica_saved_ = only_first_replica_saved_ && replica_size_ > 1 &&
                                std::ssize(files) == replica_size_ &&
                                std::ranges::all_of(files, is_in_first_replica);
    set_.series.push_back(std::move(series));
  }

  const Folder& folder_;
  FileSet set_;
  std::map<size_t, Candidates> without_pattern_;
  int replica_size_ = 0;
  bool only_first_replica_saved_ = true;
};

}  // namespace

FileGroups group_files_by_name(const Folder& folder, bool with_all_subfolders) {
  FileGroups groups;
  const auto add = [&](const std::string& prefix, const FileInfo& file) {
    if (file.is_folder || file.name.starts_with('.') || !is_safe_path(file.name)) return;
    groups[NamePattern::of(prefix + file.name).skeleton()].push_back(prefix + file.name);
  };
  for (const FileInfo& item : folder.listing()) {
    add("", item);
    if (!item.is_folder || item.name.starts_with('.') || !is_safe_path(item.name)) continue;
    if (!with_all_subfolders && !has_rank_word(item.name)) continue;
    if (item.name == "lost+found") continue;
    const Folder inner = folder.subfolder(item.name);
    for (const FileInfo& file : inner.listing()) add(item.name + "/", file);
  }
  for (auto& [skeleton, names] : groups) std::ranges::sort(names, natural_less);
  return groups;
}

bool has_shards_of_ranks(const Folder& folder) {
  Prober prober(folder);
  std::map<size_t, int> rank_by_keys;
  for (const auto& [skeleton, names] : group_files_by_name(folder)) {
    if (!may_be_sharded_files(prober, names)) continue;
    Candidates files{probe_candidate(prober, names.front())};
    if (names.size() > 1) files.push_back(probe_candidate(prober, names.back()));
    const std::optional<NamePattern> pattern = explain_names(files);
    if (pattern && tells_ranks_apart(*pattern) && !stands_alone(files)) return true;
    for (const Candidate& file : files) {
      if (!file.saver) continue;
      const int rank = file.saver->rank;
      const int first_rank = rank_by_keys.emplace(file.hash_of_keys, rank).first->second;
      if (first_rank != rank) return true;
    }
  }
  return false;
}

std::vector<std::string> remove_other_saves(Prober& prober, FileGroups& groups,
                                            const std::string& named_file) {
  if (named_file.empty()) return {};
  std::map<std::string, SaveName> split_names;
  std::map<SaveName, size_t> keys_by_series;
  for (const auto& [skeleton, names] : groups) {
    const Candidates files =
        may_be_sharded_files(prober, names) ? probe_candidates(prober, names) : Candidates();
    const std::optional<NamePattern> explained = explain_names(files);
    for (const std::string& name : names) {
      if (explained || has_rank_word(name)) split_names[name] = split_save_name(name, explained);
    }
    for (const Candidate& file : files) {
      if (file.saver) keys_by_series.emplace(split_names[file.name], file.hash_of_keys);
    }
  }
  const auto named = keys_by_series.find(split_names[named_file]);
  if (named == keys_by_series.end()) return {};

  // Another save shows in a series with the same tensors and the same name, but for its marks.
  std::set<std::string> others;
  for (const auto& [rival, keys] : keys_by_series) {
    if (keys != named->second || rival.words != named->first.words) continue;
    for (const auto& [name, split] : split_names) {
      if (sides_with(split, rival, named->first)) others.insert(name);
    }
  }
  for (auto& [skeleton, names] : groups) {
    std::erase_if(names, [&](const std::string& name) { return others.contains(name); });
  }
  std::erase_if(groups, [](const auto& group) { return group.second.empty(); });
  return {others.begin(), others.end()};
}

FileSet find_sharded_series(Prober& prober, const FileGroups& groups) {
  ShardedSeriesFinder finder(prober.folder());
  for (const auto& [skeleton, names] : groups) {
    if (!may_be_sharded_files(prober, names)) continue;
    prober.guess_ranks(names);
    finder.add_group(probe_candidates(prober, names));
  }
  return std::move(finder).finish();
}

}  // namespace shardkit::rank_files
