#include "formats/rank_files/discovery.hpp"

#include <algorithm>

#include "formats/common/index_file.hpp"
#include "formats/rank_files/names.hpp"
#include "formats/rank_files/probe.hpp"
#include "formats/rank_files/siblings.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

/// Nothing if the folder has no file under verl's names.
std::optional<FileSet> find_verl_families(const Folder& folder) {
  std::optional<int> world_size;
  std::set<std::string_view> kinds;
  for (const FileInfo& file : folder.listing()) {
    const std::optional<FileName> name = parse_name(file.name);
    if (!name) continue;
    if (world_size && world_size != name->world_size) {
      throw_cannot_run("{} holds rank files of world sizes {} and {}; move one set away",
                       printable(folder.path()), *world_size, name->world_size);
    }
    world_size = name->world_size;
    kinds.insert(name->kind);
  }
  if (!world_size) return std::nullopt;

  FileSet set;
  set.naming = FileSet::Naming::verl;
  set.mesh.sizes = {*world_size};
  set.saving_ranks = *world_size;
  for (const std::string_view kind : kFileKinds) {
    if (!kinds.contains(kind)) continue;
    NamePattern pattern = NamePattern::of(FileName{kind, *world_size, 0}.spelled());
    pattern.fields[0].role = NameField::Role::world_size;
    pattern.fields[1].role = NameField::Role::rank;
    set.families.push_back(
        {.content = kind == kExtraKind ? Family::Content::own_state : Family::Content::state_dict,
         .stem = std::string(kind),
         .has_prefix = true,
         .names = pattern.spell_all(set.mesh),
         .pattern = pattern});
  }
  return set;
}

/// An index that was cut short may have lost all that would tell whose it is.
bool has_ruined_index(const Folder& folder) {
  constexpr int64_t kShortestIndex = 100;
  const std::shared_ptr<const Readable> file = folder.open(kItemIndexFile);
  if (!file) return false;
  const std::string head = read_head(*file, kShortestIndex);
  const bool is_cut_pickle =
      file->size() < kShortestIndex && head.starts_with('\x80') && !head.ends_with('.');
  return is_cut_pickle || !describe_impostor(head).empty();
}

void read_item_index(StateDictBuilder& builder, Discovery& found) {
  const IndexFile file{.name = kItemIndexFile};
  read_index_file(builder, file, [&](const std::shared_ptr<const Readable>& content) {
    auto index = std::make_unique<ItemIndex>(*content);
    warn_of_suspects(builder, file, index->globals());
    found.set.families = index->families();
    found.set.naming = FileSet::Naming::torch_checkpointing;
    found.set.mesh.sizes = {index->world_size()};
    found.set.saving_ranks = index->world_size();
    // Without a look at every file, a mesh that was built over some of the ranks proves nothing.
    found.set.knows_world_size = false;
    found.index = std::move(index);
  });
}

/// Keys have no prefix, so those that two families share would be taken for copies of one value.
void tell_families_apart(const Folder& folder, std::vector<Family>& families) {
  std::map<std::string, std::vector<Family*>> owners;
  std::set<std::string> sharded;
  const auto has_entries = [](const Family& family) {
    return family.content == Family::Content::state_dict;
  };
  if (std::ranges::count_if(families, has_entries) < 2) return;
  for (Family& family : families) {
    if (!has_entries(family)) continue;
    std::optional<Probe> probe;
    for (size_t rank = 0; rank < family.names.size() && !probe; ++rank) {
      if (!family.names[rank].empty()) probe = probe_file(folder, family.names[rank]);
    }
    if (!probe) continue;
    for (const auto& [key, is_sharded] : probe->keys) {
      owners[key].push_back(&family);
      if (is_sharded || probe->has_flat_state) sharded.insert(key);
    }
  }
  for (const auto& [key, sharing] : owners) {
    if (sharing.size() < 2) continue;
    for (Family* family : sharing) {
      family->shared_keys.insert(key);
      if (sharded.contains(key)) family->has_prefix = true;
    }
  }
}

bool is_in_a_family_of_several(const Folder& folder, const FileSet& set, const std::string& name) {
  const auto is_there = [&](const std::string& other) {
    return !other.empty() && other != name && folder.has_file(other);
  };
  return std::ranges::any_of(set.families, [&](const Family& family) {
    return std::ranges::count(family.names, name) > 0 &&
           std::ranges::any_of(family.names, is_there);
  });
}

}  // namespace

Discovery discover_files(StateDictBuilder& builder) {
  const Folder folder = builder.origin().folder;
  Discovery found;
  if (std::optional<FileSet> set = find_verl_families(folder)) {
    found.set = std::move(*set);
    add_sibling_families(folder, group_names(folder), found.set);
    return found;
  }
  if (is_item_index(folder.store(), folder.path_of(kItemIndexFile)) || has_ruined_index(folder)) {
    read_item_index(builder, found);
  }
  if (found.index) {
    add_sibling_families(folder, group_names(folder, /*with_all_subfolders=*/true), found.set);
    return found;
  }

  const NameGroups groups = group_names(folder);
  found.set = find_sharded_families(folder, groups);
  if (found.set.families.empty()) {
    if (builder.so_far().incomplete()) return found;
    throw_cannot_run(
        "{} holds the shards of several ranks, and their names do not tell which files are of one "
        "save; give each save a folder of its own",
        printable(folder.path()));
  }
  add_sibling_families(folder, groups, found.set);
  tell_families_apart(folder, found.set.families);
  return found;
}

bool is_one_of_rank_files(const std::shared_ptr<const Store>& store, const std::string& path) {
  const std::string name = name_of(path);
  if (name == kItemIndexFile) return is_item_index(*store, path);
  const bool may_be_bare = name.ends_with(".safetensors") && !NamePattern::of(name).fields.empty();
  if (!may_be_bare && !may_hold_shards(*store, path)) return false;
  try {
    const std::string index_path = parent_of(path) + "/" + kItemIndexFile;
    if (is_item_index(*store, index_path)) {
      const std::shared_ptr<const Readable> file = store->open(index_path);
      if (!file) return false;
      for (const Family& family : ItemIndex(*file).families()) {
        if (std::ranges::count(family.names, name) > 0) return true;
      }
    }
    if (may_be_bare) return false;
    const Folder alone(store, parent_of(path), store->stat(path).value_or(FileInfo{.name = name}));
    const std::optional<Probe> probe = probe_file(alone, name);
    if (probe && !probe->saver) return false;
    const Folder folder(store, parent_of(path));
    return is_in_a_family_of_several(folder, find_sharded_families(folder, group_names(folder)),
                                     name);
  } catch (const Error&) {
    // Whatever is wrong with its neighbours, the file can still be read alone.
    return false;
  }
}

}  // namespace shardkit::rank_files
