#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "lib/read/source.hpp"

namespace shardkit {

/// A window is a range of a shared record that is read ahead with one request, for several small or
/// interleaved parts of chunks. Offsets count from the start of a record's tensor data.
class ReadWindows {
 public:
  using Fetch = std::function<void(ChunkRef chunk, int64_t offset, std::span<char> into)>;

  explicit ReadWindows(const Source& source) : source_(source) {}

  /// Announces that `used_bytes` of those in `range` will be read for `chunk`.
  void want(ChunkRef chunk, ByteRange range, int64_t used_bytes);

  /// Reads into `room` the wanted ranges that gain by being read together, as far as they fit. They
  /// replace the earlier windows.
  void fill(std::span<char> room, const Fetch& fetch);

  /// The bytes of `range`, or null if no window holds them all.
  [[nodiscard]] const char* find(uint32_t record, ByteRange range) const;

  void clear();

 private:
  struct Window {
    uint32_t record = 0;
    int64_t begin = 0;
    int64_t end = 0;
    ChunkRef chunk;  ///< One of the chunks that the window serves.
    int64_t used_bytes = 0;
    int64_t part_count = 1;
    const char* bytes = nullptr;
  };

  bool absorb(Window& window, const Window& next) const;
  [[nodiscard]] bool is_worth_reading(const Window& window) const;

  const Source& source_;
  std::vector<Window> wanted_;
  std::unordered_map<uint32_t, size_t> last_wanted_;  ///< Each record's last place in `wanted_`.
  std::vector<Window> filled_;                        ///< In the order of records and offsets.
};

}  // namespace shardkit
