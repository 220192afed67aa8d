/// Which of the weights in a folder are its model's.
#pragma once

#include <string>
#include <vector>

#include "lib/io/store.hpp"

namespace shardkit::hugging_face {

/// False too for several files of weights that no index, numbering or config joins.
[[nodiscard]] bool holds_weights(const Folder& folder);

/// What the folder's library would load: one index, or the files of weights that have none, with
/// any that their numbering shows to be missing. The folder has passed holds_weights(). Throws
/// Error if it has several sets of weights and no library prefers one.
[[nodiscard]] std::vector<std::string> choose_weights(const Folder& folder);

}  // namespace shardkit::hugging_face
