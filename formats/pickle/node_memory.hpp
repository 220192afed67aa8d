#pragma once

#include <cstddef>
#include <memory_resource>
#include <unordered_set>
#include <vector>

namespace shardkit::pickle {

/// The memory of one document's nodes and their items. A pickle has a node for every 15 bytes or
/// so, and to allocate and free each by itself would take longer than to decode it. So small pieces
/// are cut from blocks, and all is freed together. It serves one thread at a time.
class NodeMemory final : public std::pmr::memory_resource {
 public:
  NodeMemory() = default;
  NodeMemory(const NodeMemory&) = delete;
  NodeMemory& operator=(const NodeMemory&) = delete;
  ~NodeMemory() override;

  /// A piece that lasts as long as this object. `bytes` is small, and a multiple of 8.
  void* cut(std::size_t bytes) {
    if (bytes > left_bytes_) [[unlikely]] {
      add_block(bytes);
    }
    left_bytes_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  void add_block(std::size_t least_bytes);

  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* piece, std::size_t bytes, std::size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  char* next_ = nullptr;
  std::size_t left_bytes_ = 0;
  std::size_t block_bytes_ = 0;  ///< The size of the latest block.
  std::vector<void*> blocks_;
  /// A long list leaves many copies behind as it grows, so large pieces are freed one by one.
  std::unordered_set<void*> large_pieces_;
};

}  // namespace shardkit::pickle
