#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "lib/base/bytes.hpp"
#include "lib/io/file.hpp"
#include "lib/read/budget.hpp"

namespace shardkit {

/// Room for plain bytes, in blocks that are used again. The first blocks are in memory, and the
/// others in one scratch file. Any number of threads may use it, each with blocks of its own.
class BlockStore {
 public:
  static constexpr int64_t kBlockBytes = 64 << 10;

  BlockStore(const Runtime& runtime, int64_t memory_bytes);

  [[nodiscard]] int64_t take();
  void give_back(std::span<const int64_t> blocks);

  // Both stay within the block.
  void write(int64_t block, int64_t offset, std::string_view bytes) const;
  void read(int64_t block, int64_t offset, std::span<char> into) const;

 private:
  int64_t blocks_in_memory_;
  Buffer buffer_;
  char* memory_;
  ScratchFile scratch_;
  std::mutex mutex_;
  int64_t block_count_ = 0;
  std::set<int64_t> free_;
};

/// The plain bytes of one compressed record.
class UnpackedRecord final : public Readable {
 public:
  explicit UnpackedRecord(BlockStore& store) : store_(store) {}
  UnpackedRecord(const UnpackedRecord&) = delete;
  UnpackedRecord& operator=(const UnpackedRecord&) = delete;
  ~UnpackedRecord() override { store_.give_back(blocks_); }

  void append(std::string_view bytes);
  [[nodiscard]] int64_t size() const override { return size_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;

  BlockStore& store_;
  std::vector<int64_t> blocks_;
  int64_t size_ = 0;
};

/// The compressed records that several chunks share. Each is unpacked once for all threads, and
/// kept until as many bytes have been delivered from it as its chunks have.
class UnpackedRecords {
 public:
  /// It holds at most a quarter of the threads' memory for streams.
  UnpackedRecords(const Runtime& runtime, const Budget& budget);

  /// Adds a chunk of a record. Call it for all of them before any reading.
  void expect(uint32_t record, int64_t chunk_bytes) {
    slots_[record].expected_bytes += chunk_bytes;
  }
  [[nodiscard]] bool expects(uint32_t record) const { return slots_.contains(record); }

  /// Calls `unpack` unless the record is at hand. Other threads that want the record wait for it.
  [[nodiscard]] std::shared_ptr<const Readable> get(
      uint32_t record, const std::function<void(UnpackedRecord&)>& unpack);

  void note_delivered(uint32_t record, int64_t bytes);

  /// Lets go of all records, between two passes.
  void release_all();

 private:
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<const Readable> plain;
    int64_t expected_bytes = 0;
    int64_t delivered_bytes = 0;
  };

  BlockStore store_;
  std::map<uint32_t, Slot> slots_;
};

}  // namespace shardkit
