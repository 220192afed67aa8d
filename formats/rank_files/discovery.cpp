#include "formats/rank_files/discovery.hpp"

#include <algorithm>

#include "formats/common/index_file.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

/// Returns nothing if the folder has no file under verl's names. verl's saves in one folder differ
/// in their world sizes, so `named` tells which is meant.
std::optional<FileSet> find_verl_series(const Folder& folder,
                                        const std::optional<VerlName>& named) {
  FileSet set;
  std::optional<int> world_size;
  std::set<std::string_view> kinds;
  for (const FileInfo& file : folder.listing()) {
    const std::optional<VerlName> name = parse_verl_name(file.name);
    if (!name) continue;
    if (named && named->world_size != name->world_size) {
      set.other_saves.push_back(file.name);
      continue;
    }
    if (world_size && world_size != name->world_size) {
      throw_cannot_run("{} holds rank files of world sizes {} and {}; name a file of one set",
                       printable(folder.path()), *world_size, name->world_size);
    }
    world_size = name->world_size;
    kinds.insert(name->kind);
  }
  if (!world_size) return std::nullopt;

  set.naming = FileSet::Naming::verl;
  set.mesh.sizes = {*world_size};
  set.saving_ranks = *world_size;
  for (const std::string_view kind : kVerlKinds) {
    if (!kinds.contains(kind)) continue;
    NamePattern pattern =
        NamePattern::of(fmt::format("{}_world_size_{}_rank_0.pt", kind, *world_size));
    pattern.fields[0].role = NameField::Role::world_size;
    pattern.fields[1].role = NameField::Role::rank;
    set.series.push_back({.content = kind == kVerlExtraState ? FileSeries::Content::per_rank_state
                                                             : FileSeries::Content::state_dict,
                          .stem = std::string(kind),
                          .has_prefix = true,
                          .names = pattern.spell_all(set.mesh),
                          .pattern = pattern});
  }
  return set;
}

std::string head_of_item_index(const Store& store, const std::string& folder) {
  return store.read_head(folder + "/" + kItemIndexFile, kItemIndexHeadBytes).value_or("");
}

/// An index that was cut short may have lost all that would tell whose it is, so that counts too.
bool has_sound_or_ruined_index(const Folder& folder) {
  constexpr size_t kShortestIndex = 100;
  if (!folder.has_file(kItemIndexFile)) return false;
  const std::string head =
      folder.store().read_head(folder.path_of(kItemIndexFile), kItemIndexHeadBytes).value_or("");
  const bool is_cut_pickle =
      head.size() < kShortestIndex && head.starts_with('\x80') && !head.ends_with('.');
  return starts_like_item_index(head) || is_cut_pickle ||
         !describe_impostor(head.substr(0, kShortestIndex)).empty();
}

void read_item_index(StateDictBuilder& builder, Discovery& found) {
  const IndexFile file{.name = kItemIndexFile};
  read_index_file(builder, file, [&](const std::shared_ptr<const Readable>& content) {
    auto index = std::make_unique<ItemIndex>(*content);
    warn_of_suspects(builder, file, index->globals());
    found.set.series = index->list_series();
    found.set.naming = FileSet::Naming::torch_checkpointing;
    found.set.mesh.sizes = {index->world_size()};
    found.set.saving_ranks = index->world_size();
    // Without a look at every file, a mesh that was built over some of the ranks proves nothing.
    found.set.knows_world_size = false;
    found.index = std::move(index);
  });
}

/// Gives a prefix to the keys that two series share, which would else be taken for copies of one
/// value.
void tell_series_apart(Prober& prober, std::vector<FileSeries>& all) {
  std::map<std::string, std::vector<FileSeries*>> owners;
  std::set<std::string> sharded;
  const auto has_entries = [](const FileSeries& series) {
    return series.content == FileSeries::Content::state_dict;
  };
  if (std::ranges::count_if(all, has_entries) < 2) return;
  for (FileSeries& series : all) {
    if (!has_entries(series)) continue;
    const Probe* probe = nullptr;
    for (size_t rank = 0; rank < series.names.size() && probe == nullptr; ++rank) {
      if (!series.names[rank].empty()) probe = prober.probe(series.names[rank]);
    }
    if (probe == nullptr) continue;
    for (const auto& [key, is_sharded] : *probe->keys) {
      owners[key].push_back(&series);
      if (is_sharded || probe->has_flat_state) sharded.insert(key);
    }
  }
  for (const auto& [key, sharing] : owners) {
    if (sharing.size() < 2) continue;
    for (FileSeries* series : sharing) {
      series->shared_keys.insert(key);
      if (sharded.contains(key)) series->has_prefix = true;
    }
  }
}

bool is_in_a_series_of_several(const Folder& folder, const FileSet& set, const std::string& name) {
  const auto is_there = [&](const std::string& other) {
    return !other.empty() && other != name && folder.has_file(other);
  };
  return std::ranges::any_of(set.series, [&](const FileSeries& series) {
    return std::ranges::count(series.names, name) > 0 &&
           std::ranges::any_of(series.names, is_there);
  });
}

}  // namespace

bool has_item_index(const Folder& folder) {
  return folder.has_file(kItemIndexFile) &&
         starts_like_item_index(head_of_item_index(folder.store(), folder.path()));
}

Discovery discover_files(StateDictBuilder& builder, const std::string& named_file, Prober& prober) {
  const Folder& folder = prober.folder();
  Discovery found;
  if (std::optional<FileSet> set = find_verl_series(folder, parse_verl_name(named_file))) {
    found.set = std::move(*set);
    add_sibling_series(prober, group_files_by_name(folder), found.set);
    return found;
  }
  if (has_sound_or_ruined_index(folder)) read_item_index(builder, found);
  if (found.index) {
    add_sibling_series(prober, group_files_by_name(folder, /*with_all_subfolders=*/true),
                       found.set);
    return found;
  }

  FileGroups groups = group_files_by_name(folder);
  std::vector<std::string> other_saves = remove_other_saves(prober, groups, named_file);
  found.set = find_sharded_series(prober, groups);
  found.set.other_saves = std::move(other_saves);
  if (found.set.series.empty()) {
    if (builder.so_far().incomplete()) return found;
    throw_cannot_run(
        "{} holds the shards of several ranks, and their names do not tell which files are of one "
        "save; give each save a folder of its own",
        printable(folder.path()));
  }
  add_sibling_series(prober, groups, found.set);
  tell_series_apart(prober, found.set.series);
  return found;
}

bool is_one_of_rank_files(const std::shared_ptr<const Store>& store, const std::string& path) {
  const std::string name = name_of(path);
  const auto is_beside_index = [&] {
    return starts_like_item_index(head_of_item_index(*store, parent_of(path)));
  };
  if (name == kItemIndexFile) return is_beside_index();
  // Most files that come here stand alone, so their folder is listed only once that is in doubt.
  Prober prober(Folder(store, parent_of(path), {.name = name}));
  const bool may_be_bare = name.ends_with(".safetensors") && !NamePattern::of(name).fields.empty();
  if (!may_be_bare && !prober.may_hold_shards(name)) return false;
  try {
    if (is_beside_index()) {
      const Folder of_index(store, parent_of(path), {.name = kItemIndexFile});
      for (const FileSeries& series :
           ItemIndex(*of_index.open_existing(kItemIndexFile)).list_series()) {
        if (std::ranges::count(series.names, name) > 0) return true;
      }
    }
    if (may_be_bare) return false;
    const Probe* probe = prober.probe(name);
    if (probe != nullptr && !probe->saver) return false;
    prober.list_folder();
    FileGroups groups = group_files_by_name(prober.folder());
    remove_other_saves(prober, groups, name);
    return is_in_a_series_of_several(prober.folder(), find_sharded_series(prober, groups), name);
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    // Whatever is wrong with its neighbours' contents, the file can still be read alone.
    return false;
  }
}

}  // namespace shardkit::rank_files
