#include "lib/read/zstd_stream.hpp"

#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>

namespace shardkit {

ZstdStream::ZstdStream(int64_t window_bytes, int64_t read_bytes)
    : context_(ZSTD_createDCtx(), ZSTD_freeDCtx), read_bytes_(read_bytes) {
  if (!context_) throw std::bad_alloc();
  // The range that zstd accepts, as powers of two.
  constexpr int kLeastWindowLog = 10;
  constexpr int kMostWindowLog = 31;
  const int window_log =
      static_cast<int>(std::bit_width(static_cast<std::uint64_t>(window_bytes))) - 1;
  ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax,
                         std::clamp(window_log, kLeastWindowLog, kMostWindowLog));
}

void ZstdStream::start(const Slice& stored) {
  ZSTD_DCtx_reset(context_.get(), ZSTD_reset_session_only);
  stored_ = stored;
  unread_ = {};
  next_stored_ = 0;
  position_ = 0;
  inside_frame_ = true;
}

int64_t ZstdStream::memory_bytes() const {
  return static_cast<int64_t>(ZSTD_sizeof_DCtx(context_.get())) + read_bytes_;
}

void ZstdStream::refill() {
  const int64_t count = std::min(read_bytes_, stored_.size() - next_stored_);
  unread_ = stored_.peek(next_stored_, input_.get(count));
  next_stored_ += count;
}

int64_t ZstdStream::pull(std::span<char> into) {
  ZSTD_outBuffer out{into.data(), into.size(), 0};
  while (out.pos < out.size) {
    if (unread_.empty()) refill();
    if (unread_.empty() && !inside_frame_) break;
    ZSTD_inBuffer in{unread_.data(), unread_.size(), 0};
    const size_t before = out.pos;
    const size_t result = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_getErrorCode(result) == ZSTD_error_frameParameter_windowTooLarge) {
      throw_cannot_run(
          "a zstd record needs a larger window than a thread's share of --memory; raise --memory "
          "or lower --threads");
    }
    if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation) throw std::bad_alloc();
    if (ZSTD_isError(result) != 0) {
      throw_damage("zstd cannot decompress it: {}", ZSTD_getErrorName(result));
    }
    if (unread_.empty() && out.pos == before) throw_damage("its zstd frame is cut short");
    unread_.remove_prefix(in.pos);
    inside_frame_ = result != 0;
  }
  position_ += static_cast<int64_t>(out.pos);
  return static_cast<int64_t>(out.pos);
}

}  // namespace shardkit
