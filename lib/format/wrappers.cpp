#include "lib/format/wrappers.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit {

bool is_plain_wrapper(const std::string& type) {
  return std::ranges::any_of(frameworks().words(WordList::plain_wrapper),
                             [&](const std::string& glob) { return glob_matches(glob, type); });
}

bool needs_its_records(const Source& source, const Entry& entry) {
  const StorageLayout& layout = source.storage_layout_of(entry);
  if (layout.is_foreign()) return true;
  if (layout.wrapper_type.empty() || is_plain_wrapper(layout.wrapper_type)) return false;
  // A chunk with a view of its own is not what its record holds, but was made of it.
  return std::ranges::all_of(entry.chunks(),
                             [](const Chunk& chunk) { return chunk.view == kNone; });
}

}  // namespace shardkit
