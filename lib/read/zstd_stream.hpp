#pragma once

#include <memory>
#include <span>

#include "lib/base/bytes.hpp"
#include "lib/io/readable.hpp"

struct ZSTD_DCtx_s;

namespace shardkit {

/// Decompresses the zstd frames of one record, front to back. Damage throws Fault.
class ZstdStream {
 public:
  /// A frame that needs a window larger than `window_bytes` throws Error.
  ZstdStream(int64_t window_bytes, int64_t read_bytes);

  /// Starts on another record; reusing a stream spares its buffers.
  void start(const Slice& stored);

  /// Fills `into` unless the record ends first. Returns how many bytes it gave.
  int64_t pull(std::span<char> into);

  /// The plain bytes given so far.
  [[nodiscard]] int64_t position() const { return position_; }
  [[nodiscard]] int64_t memory_bytes() const;

 private:
  void refill();

  std::unique_ptr<ZSTD_DCtx_s, size_t (*)(ZSTD_DCtx_s*)> context_;
  int64_t read_bytes_;
  Slice stored_{{}};
  Buffer input_;
  std::string_view unread_;
  int64_t next_stored_ = 0;
  int64_t position_ = 0;
  bool inside_frame_ = true;
};

}  // namespace shardkit
