#pragma once

#include <limits>
#include <mutex>

#include "lib/base/bytes.hpp"
#include "lib/base/runtime.hpp"
#include "lib/io/file.hpp"

namespace shardkit {

/// Room for any number of bytes. The first lie in memory, and the others in a scratch file that is
/// made when they are first written. Any number of threads may use it, each with ranges of its own.
class SpillBuffer final : public Readable {
 public:
  SpillBuffer(const Runtime& runtime, int64_t memory_bytes);

  void write(int64_t offset, std::span<const std::string_view> parts);

  /// Bytes that have been written. If all of them lie in memory, so does the slice.
  [[nodiscard]] Slice slice(ByteRange range) const;

  [[nodiscard]] int64_t size() const override { return std::numeric_limits<int64_t>::max(); }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;
  /// How many of the first bytes of `range` lie in memory.
  [[nodiscard]] int64_t bytes_in_memory(ByteRange range) const;

  Buffer buffer_;
  std::span<char> memory_;
  std::mutex mutex_;
  ScratchFile scratch_;
};

}  // namespace shardkit
