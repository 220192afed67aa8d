#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <set>
#include <thread>

#include "lib/io/sink.hpp"
#include "lib/io/spill_buffer.hpp"

namespace shardkit {

/// Gathers writes into upload parts, and sends each part on threads of its own as soon as it is
/// full. A failure to send is thrown by a later call.
class UploadBuffers final : public Writable {
 public:
  struct Sizes {
    int64_t part_bytes = 0;
    /// How many upload parts are held at once. Those that do not fit `memory_bytes` lie in scratch
    /// space.
    int64_t cells = 0;
    int64_t memory_bytes = 0;
    int connections = 1;
  };

  /// The references must outlive the buffers. `progress` gets the bytes that were sent.
  UploadBuffers(UploadFiles& files, const Runtime& runtime, Sizes sizes, ProgressMeter& progress);
  UploadBuffers(const UploadBuffers&) = delete;
  UploadBuffers& operator=(const UploadBuffers&) = delete;
  ~UploadBuffers() override;

  /// Opens the parts that begin within `range`, and waits for room if need be. The last one ends
  /// with the range.
  void open(uint32_t file, ByteRange range);

  /// Bytes that fall into no open part are dropped.
  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;

  /// Writes to a file of unknown size, whose bytes come in order. It opens parts as it needs them.
  void append(uint32_t file, int64_t offset, std::string_view bytes);
  /// Ends the last part of a file that append() wrote.
  void close(uint32_t file, int64_t size);

  /// Gives up a file's open parts, but for the last `kept`, and returns their ranges.
  std::vector<ByteRange> discard(uint32_t file, size_t kept);

  /// Waits until every full part has been sent.
  void drain();

 private:
  using PartId = std::pair<uint32_t, int64_t>;
  struct Part {
    int64_t cell = 0;
    int64_t length = 0;
    int64_t filled = 0;
  };
  using Parts = std::map<PartId, Part>;

  void queue_if_full(Parts::iterator part);
  void send_parts();
  void send(PartId id, const Part& part);
  void keep_failure();

  UploadFiles& files_;
  ProgressMeter& progress_;
  int64_t part_bytes_;
  SpillBuffer cells_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<int64_t> free_cells_;  ///< The lowest are in memory, and are taken first.
  Parts open_;
  std::deque<std::pair<PartId, Part>> full_;
  int64_t unsent_ = 0;
  bool is_ending_ = false;
  std::exception_ptr failure_;
  std::vector<std::jthread> senders_;
};

}  // namespace shardkit
