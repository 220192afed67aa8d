/// Files of sharded tensors under any names, which only their contents show to belong together.
#pragma once

#include <map>

#include "formats/rank_files/file_set.hpp"
#include "lib/io/store.hpp"

namespace shardkit::rank_files {

/// Names that differ only in their numbers, each group in natural order.
using NameGroups = std::map<std::string, std::vector<std::string>>;

/// The folder's files, and those of its subfolders that are named for a rank, or of all of them.
[[nodiscard]] NameGroups group_names(const Folder& folder, bool with_all_subfolders = false);

/// Reads only a few of the files.
[[nodiscard]] bool has_shards_of_ranks(const Folder& folder);

/// The families of sharded tensors; there may be none. Throws Error if they are of several jobs.
[[nodiscard]] FileSet find_sharded_families(const Folder& folder, const NameGroups& groups);

}  // namespace shardkit::rank_files
