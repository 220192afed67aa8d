#include "lib/read/compressed_records.hpp"

#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <array>

#include "lib/base/limits.hpp"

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

int64_t BlockStore::take() {
  const std::lock_guard lock(mutex_);
  if (!free_.empty()) return free_.extract(free_.begin()).value();
  return block_count_++;
}

void BlockStore::give_back(std::span<const int64_t> blocks) {
  const std::lock_guard lock(mutex_);
  free_.insert(blocks.begin(), blocks.end());
}

void BlockStore::write(int64_t block, int64_t offset, std::string_view bytes) {
  bytes_.write(block * kBlockBytes + offset, std::array{bytes});
}

void BlockStore::read(int64_t block, int64_t offset, std::span<char> into) const {
  bytes_.read(block * kBlockBytes + offset, into);
}

void UnpackedRecord::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const int64_t within = size_ % BlockStore::kBlockBytes;
    if (within == 0) blocks_.push_back(store_.take());
    const std::string_view part = bytes.substr(0, BlockStore::kBlockBytes - within);
    store_.write(blocks_.back(), within, part);
    size_ += std::ssize(part);
    bytes.remove_prefix(part.size());
  }
}

void UnpackedRecord::read_within(int64_t offset, std::span<char> into) const {
  while (!into.empty()) {
    const int64_t within = offset % BlockStore::kBlockBytes;
    const int64_t count = std::min(std::ssize(into), BlockStore::kBlockBytes - within);
    store_.read(blocks_[offset / BlockStore::kBlockBytes], within, into.first(count));
    offset += count;
    into = into.subspan(count);
  }
}

UnpackedRecords::UnpackedRecords(const Runtime& runtime, const Budget& budget)
    : store_(runtime, std::min(budget.stream_bytes * budget.workers / 4, 16 * kMiB)) {}

std::shared_ptr<const Readable> UnpackedRecords::get(
    uint32_t record, const std::function<void(UnpackedRecord&)>& unpack) {
  Slot& slot = slots_.at(record);
  const std::lock_guard lock(slot.mutex);
  if (!slot.plain) {
    auto plain = std::make_shared<UnpackedRecord>(store_);
    unpack(*plain);
    slot.plain = std::move(plain);
  }
  return slot.plain;
}

void UnpackedRecords::note_delivered(uint32_t record, int64_t bytes) {
  Slot& slot = slots_.at(record);
  const std::lock_guard lock(slot.mutex);
  slot.delivered_bytes += bytes;
  if (slot.delivered_bytes < slot.expected_bytes) return;
  slot.plain.reset();
  slot.delivered_bytes = 0;
}

void UnpackedRecords::release_all() {
  for (auto& [record, slot] : slots_) {
    slot.plain.reset();
    slot.delivered_bytes = 0;
  }
}

}  // namespace shardkit
