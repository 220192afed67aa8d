/// Which of the weights in a folder are its model's.
#pragma once

#include <string>
#include <vector>

#include "lib/io/store.hpp"

namespace shardkit::hugging_face {

/// Goes by the names of files alone.
[[nodiscard]] bool holds_weights(const Folder& folder);

/// What the folder's library would load: one index, or the files of weights that have none, with
/// any that their numbering shows to be missing. The folder has passed holds_weights(). Throws
/// Error if it has several sets of weights and no library prefers one.
[[nodiscard]] std::vector<std::string> choose_weights(const Folder& folder);

}  // namespace shardkit::hugging_face
