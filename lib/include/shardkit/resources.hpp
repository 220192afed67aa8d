/// What a call that reads tensor data may use.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "shardkit/error.hpp"

namespace shardkit {

/// None of these changes a byte of any output.
struct Resources {
  /// At most this many threads; 0 chooses by the machine and the store.
  int threads = 0;
  /// Bounds all data buffers together; at least 1 MiB. The index comes on top.
  std::int64_t memory_bytes = std::int64_t{512} << 20;
  /// Once this turns true, the call undoes its work and throws Error.
  const std::atomic<bool>* cancel = nullptr;
  /// Told how far a pass over the data is. Called from any thread, but by one at a time.
  std::function<void(std::int64_t done_bytes, std::int64_t total_bytes)> progress;
  /// Gets the warnings of the calls that return no report: read_box(), write_npy() and the reads of
  /// a Reader. Called before such a call returns, from its thread, and by one thread at a time.
  std::function<void(const Finding& warning)> warn = {};
};

/// The usual Resources::memory_bytes, or less where the process's control group allows little.
[[nodiscard]] std::int64_t default_memory_bytes();

}  // namespace shardkit
