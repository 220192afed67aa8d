/// Which files of a folder the ranks of one job saved.
#pragma once

#include "formats/rank_files/item_index.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::rank_files {

struct Discovery {
  FileSet set;
  /// Null unless the folder has one that can be read.
  std::unique_ptr<ItemIndex> index;
};

/// For the origin's folder. Reports a damaged index. Throws Error if the files are of several jobs.
[[nodiscard]] Discovery discover_files(StateDictBuilder& builder);

/// Whether the file is one of several that make up the checkpoint of its folder.
[[nodiscard]] bool is_one_of_rank_files(const std::shared_ptr<const Store>& store,
                                        const std::string& path);

}  // namespace shardkit::rank_files
