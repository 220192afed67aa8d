#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "lib/io/readable.hpp"

namespace shardkit {

/// Keeps the small reads by which remote files are opened. Each fetches some of its surroundings
/// too, so that a file takes a few requests however often it is opened. Any thread may read.
class IndexCache {
 public:
  /// `file` has a path, and the same bytes as any other that had this path.
  void read(const Readable& file, int64_t offset, std::span<char> into);

  [[nodiscard]] bool has_end_of(const Readable& file) const;

 private:
  /// A path and an offset.
  using Place = std::pair<std::string, int64_t>;

  /// Null unless one block has all of the range. It is then set to start at the range.
  [[nodiscard]] std::shared_ptr<const char> find(const Readable& file, ByteRange range) const;
  void keep(Place place, std::shared_ptr<const std::string> block);

  mutable std::mutex mutex_;
  std::multimap<Place, std::shared_ptr<const std::string>> blocks_;
  std::deque<decltype(blocks_)::iterator> oldest_first_;
  int64_t held_bytes_ = 0;
};

}  // namespace shardkit
