/// Finds which files of a folder the ranks of one job saved.
#pragma once

#include <map>

#include "formats/rank_files/item_index.hpp"
#include "formats/rank_files/probe.hpp"

namespace shardkit::rank_files {

struct Discovery {
  FileSet set;
  /// torch_checkpointing's index; null unless the folder has one that can be read.
  std::unique_ptr<ItemIndex> index;
};

/// Finds the rank files in the origin's folder: those of the same save as `named_file`, or all if
/// that is empty. Reports a damaged index. Throws Error if the files are of several jobs.
[[nodiscard]] Discovery discover_files(StateDictBuilder& builder, const std::string& named_file,
                                       Prober& prober);

/// Whether the folder has torch_checkpointing's index.
[[nodiscard]] bool has_item_index(const Folder& folder);

/// Whether the file at `path` is one of several that the ranks of a job saved together.
[[nodiscard]] bool is_one_of_rank_files(const std::shared_ptr<const Store>& store,
                                        const std::string& path);

/// Whether the folder has sharded tensors of several ranks, under any names. It reads only the
/// first and the last of the files that are named alike.
[[nodiscard]] bool has_shards_of_ranks(const Folder& folder);

/// Each group has the file names that differ only in their numbers, in natural order. Its key is
/// their NamePattern::skeleton().
using FileGroups = std::map<std::string, std::vector<std::string>>;

/// Groups the folder's files, and those in its subfolders that are named for a rank.
[[nodiscard]] FileGroups group_files_by_name(const Folder& folder,
                                             bool with_all_subfolders = false);

/// Takes the files of other saves than that of `named_file` out of `groups`, and returns them.
std::vector<std::string> remove_other_saves(Prober& prober, FileGroups& groups,
                                            const std::string& named_file);

/// Finds the series that hold sharded tensors, if any do. Throws Error if they are of several jobs.
[[nodiscard]] FileSet find_sharded_series(Prober& prober, const FileGroups& groups);

/// Adds to `set` the series whose names alone show that each rank of its job saved one file.
void add_sibling_series(Prober& prober, const FileGroups& groups, FileSet& set);

}  // namespace shardkit::rank_files
