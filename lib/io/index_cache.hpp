/// The small reads by which the files of a slow store are opened.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "lib/base/limits.hpp"
#include "lib/io/readable.hpp"

namespace shardkit {

/// Keeps those reads. Each fetches some of its surroundings too, so that a file takes a few
/// requests however often it is opened. Any thread may use it.
class IndexCache : public std::enable_shared_from_this<IndexCache> {
 public:
  static constexpr int64_t kMostBytes = 64 * kMiB;

  /// The same bytes as `file`, behind this cache. `file` has a path, and the same bytes as any
  /// other that had this path.
  [[nodiscard]] std::shared_ptr<const Readable> view_of(std::shared_ptr<const Readable> file);

  void read(const Readable& file, int64_t offset, std::span<char> into);

  /// Fills `into` and returns true if those bytes are here, as all of a small file's soon are.
  [[nodiscard]] bool recall(const Readable& file, int64_t offset, std::span<char> into) const;

  [[nodiscard]] bool has_end_of(const Readable& file) const;

 private:
  /// A path and an offset.
  using Place = std::pair<std::string, int64_t>;

  /// Returns the bytes of `range`, or null unless one block has all of them.
  [[nodiscard]] std::shared_ptr<const char> find(const Readable& file, ByteRange range) const;
  void keep(Place place, std::shared_ptr<const std::string> block);

  mutable std::mutex mutex_;
  std::multimap<Place, std::shared_ptr<const std::string>> blocks_;
  std::deque<decltype(blocks_)::iterator> oldest_first_;
  int64_t held_bytes_ = 0;
};

}  // namespace shardkit
