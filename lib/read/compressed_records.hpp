/// Reading records that are compressed with zstd.
///
/// A record with one reader is streamed. One that chunks share is unpacked for all threads by the
/// first that needs it, and let go when its chunks have been delivered.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <vector>

#include "lib/base/bytes.hpp"
#include "lib/io/readable.hpp"
#include "lib/io/spill_buffer.hpp"
#include "lib/read/source.hpp"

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

/// Room for plain bytes, in blocks that are used again. The first blocks are in memory, and the
/// others in one scratch file. Any number of threads may use it, each with blocks of its own.
class BlockStore {
 public:
  static constexpr int64_t kBlockBytes = 64 << 10;

  BlockStore(const Runtime& runtime, int64_t memory_bytes) : bytes_(runtime, memory_bytes) {}

  [[nodiscard]] int64_t take();
  void give_back(std::span<const int64_t> blocks);

  // The bytes of a read or write must lie within the block.
  void write(int64_t block, int64_t offset, std::string_view bytes);
  void read(int64_t block, int64_t offset, std::span<char> into) const;

 private:
  SpillBuffer bytes_;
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
  /// The records take at most a quarter of the threads' memory for streams.
  UnpackedRecords(const Runtime& runtime, const Budget& budget);

  /// Adds a chunk of a record. Call this for every chunk before any reading.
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
