/// What a job may use: threads, memory, and other processes, such as those of an MPI launch.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace shardkit {

/// The limits of a job. None of them changes a byte of any output.
struct Resources {
  /// At most this many threads; 0 chooses by the machine and the store.
  int threads = 0;
  /// Bounds all data buffers together; at least 1 MiB. The index comes on top.
  std::int64_t memory_bytes = std::int64_t{512} << 20;
  /// Once this turns true, the call undoes its work and throws Error.
  const std::atomic<bool>* cancel = nullptr;
  /// Called with the progress of a pass over the data. Any thread may call it, but only one at a
  /// time.
  std::function<void(std::int64_t done_bytes, std::int64_t total_bytes)> progress;
};

/// The usual Resources::memory_bytes, or less where the process's control group allows little.
[[nodiscard]] std::int64_t default_memory_bytes();

/// Processes that run the same build of the library on a shared file system. Each calls the same
/// job with the same arguments, and the job calls the team from that thread alone. If the job
/// throws on one member, the others may wait for it for ever, so the caller must then end them all.
class Team {
 public:
  virtual ~Team() = default;

  /// This process's number, from 0 up to size().
  [[nodiscard]] virtual int member() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] bool leads() const { return member() == 0; }

  /// Every member calls it. The leader's `receive` gets each member's message in order, its own
  /// first.
  virtual void collect(std::string_view message,
                       const std::function<void(std::string_view)>& receive) = 0;

  /// Every member calls it, and gets the leader's message.
  virtual std::string broadcast(std::string message) = 0;
};

}  // namespace shardkit
