/// A run names its newest step in a small file, or by a link.
#pragma once

#include <optional>
#include <string>

#include "lib/io/store.hpp"

namespace shardkit {

struct Pointer {
  std::string name;  ///< Of the file or the link.
  std::string tag;   ///< What it says.
  /// The entry of the same folder that it leads to; nothing if that is not there.
  std::optional<FileInfo> step;
};

/// Nothing if the folder has no pointer.
[[nodiscard]] std::optional<Pointer> read_pointer(const Folder& folder);

/// The entry that the folder's pointer leads to; nothing if it has no pointer. Throws Error if that
/// entry is not there.
[[nodiscard]] std::optional<FileInfo> follow_pointer(const Folder& folder);

}  // namespace shardkit
