#include "lib/read/unpacked_records.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "lib/base/limits.hpp"

namespace shardkit {

BlockStore::BlockStore(const Runtime& runtime, int64_t memory_bytes)
    : blocks_in_memory_(memory_bytes / kBlockBytes),
      memory_(buffer_.get(memory_bytes).data()),
      scratch_(*runtime.posix, runtime.scratch_folder) {}

int64_t BlockStore::take() {
  const std::lock_guard lock(mutex_);
  if (!free_.empty()) return free_.extract(free_.begin()).value();
  // The scratch file cannot be resized while it is read, so it gets any size that it may need at
  // once. Only what is written takes space.
  if (block_count_ == blocks_in_memory_) scratch_.resize(std::numeric_limits<int64_t>::max());
  return block_count_++;
}

void BlockStore::give_back(std::span<const int64_t> blocks) {
  const std::lock_guard lock(mutex_);
  free_.insert(blocks.begin(), blocks.end());
}

void BlockStore::write(int64_t block, int64_t offset, std::string_view bytes) const {
  if (block < blocks_in_memory_) {
    bytes.copy(memory_ + block * kBlockBytes + offset, bytes.size());
  } else {
    scratch_.write((block - blocks_in_memory_) * kBlockBytes + offset, std::array{bytes});
  }
}

void BlockStore::read(int64_t block, int64_t offset, std::span<char> into) const {
  if (block < blocks_in_memory_) {
    std::memcpy(into.data(), memory_ + block * kBlockBytes + offset, into.size());
  } else {
    scratch_.read((block - blocks_in_memory_) * kBlockBytes + offset, into);
  }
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
