/// Writing at offsets, from several threads.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "lib/base/requests.hpp"
#include "shardkit/error.hpp"

namespace shardkit {

/// Numbered files that take writes at offsets, from several threads at once.
class Writable {
 public:
  virtual ~Writable() = default;

  /// Writes `parts` end to end. No byte is written twice.
  virtual void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) = 0;

  /// Whether a write to `file` would have to wait for another thread's. Only a hint.
  [[nodiscard]] virtual bool is_busy(uint32_t /*file*/) const { return false; }

  [[nodiscard]] virtual RequestPolicy requests() const { return request_policy(Latency::memory); }

  void write_bytes(uint32_t file, int64_t offset, std::string_view bytes) {
    write(file, offset, {&bytes, 1});
  }
};

/// The length of `parts`, taken end to end.
[[nodiscard]] int64_t total_size(std::span<const std::string_view> parts);
/// The bytes that lie in `range`, of `parts` taken end to end.
[[nodiscard]] std::vector<std::string_view> cut_out(std::span<const std::string_view> parts,
                                                    ByteRange range);

}  // namespace shardkit
