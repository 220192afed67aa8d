/// Hugging Face model folders: finding their weights, reading them, and writing a folder.
#pragma once

#include <string>
#include <vector>

#include "lib/format/format.hpp"

namespace shardkit::hugging_face {

/// Whether the folder holds the weights of one model. Several files of weights that no index,
/// numbering or config joins do not count.
[[nodiscard]] bool holds_weights(const Folder& folder);

/// The files that the folder's library would load: one index, or the files of weights that have
/// none, with any that their numbering shows to be missing. Requires holds_weights(folder). Throws
/// Error if it has several sets of weights and no library prefers one.
[[nodiscard]] std::vector<std::string> choose_weights(const Folder& folder);

/// Adds the weights to the builder. `names` is one index, or the files of weights that have none.
void read_weights(StateDictBuilder& builder, const std::vector<std::string>& names, int threads);

/// Plans a model folder: the weights, under the names that their library loads, and the model's
/// side files.
[[nodiscard]] CopyPlan plan_folder(const WriteJob& job);

/// Plans only the shards of the weights, and their index.
[[nodiscard]] CopyPlan plan_shards(const WriteJob& job, const std::string& index_name);

}  // namespace shardkit::hugging_face
