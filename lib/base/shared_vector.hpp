/// A list for the rows of a state dict, of which there can be millions.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <utility>

namespace shardkit {

/// Behaves as a vector of plain items, in 16 bytes. A few small items lie in the list itself, and
/// move with it. More lie in a block that copies of the list share until one of them is changed.
template <class T>
class SharedVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SharedVector() = default;
  SharedVector(const SharedVector& other) : room_(other.room_), state_(other.state_) {
    if (has_block()) block()->owners.fetch_add(1, std::memory_order_relaxed);
  }
  SharedVector(SharedVector&& other) noexcept
      : room_(other.room_), state_(std::exchange(other.state_, 0)) {}
  SharedVector& operator=(SharedVector other) noexcept {
    std::swap(room_, other.room_);
    std::swap(state_, other.state_);
    return *this;
  }
  ~SharedVector() {
    if (has_block()) release(block());
  }

  [[nodiscard]] size_t size() const { return state_ & ~kHasBlock; }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] const T* data() const {
    return std::launder(has_block() ? reinterpret_cast<const T*>(block() + 1)
                                    : reinterpret_cast<const T*>(room_.data()));
  }
  [[nodiscard]] const T* begin() const { return data(); }
  [[nodiscard]] const T* end() const { return data() + size(); }
  const T& operator[](size_t index) const { return data()[index]; }
  [[nodiscard]] const T& at(size_t index) const { return data()[checked(index)]; }

  void reserve(size_t count) {
    if (count > own_capacity()) move_to_block(std::max(count, size()));
  }

  /// Adds `count` items, and returns them to be filled.
  T* grow(size_t count) {
    const size_t old_size = size();
    if (old_size + count > own_capacity()) move_to_block(std::max(old_size + count, 2 * old_size));
    state_ += static_cast<std::uint32_t>(count);
    return const_cast<T*>(data()) + old_size;
  }
  void push_back(T item) { *grow(1) = item; }

  /// The item, to be changed.
  T& own(size_t index) {
    reserve(size());
    return const_cast<T*>(data())[checked(index)];
  }

  friend bool operator==(const SharedVector& a, const SharedVector& b) {
    return a.size() == b.size() &&
           (a.data() == b.data() || std::equal(a.begin(), a.end(), b.begin()));
  }

 private:
  /// The items follow it.
  struct Block {
    std::atomic<std::uint32_t> owners;
    std::uint32_t capacity;
  };
  static_assert(alignof(T) <= sizeof(Block));

  static constexpr std::uint32_t kHasBlock = std::uint32_t{1} << 31;
  static constexpr size_t kRoomBytes = 12;

  [[nodiscard]] bool has_block() const { return (state_ & kHasBlock) != 0; }
  [[nodiscard]] Block* block() const {
    void* address = nullptr;
    std::memcpy(static_cast<void*>(&address), room_.data(), sizeof address);
    return static_cast<Block*>(address);
  }

  [[nodiscard]] size_t checked(size_t index) const {
    if (index >= size()) throw std::out_of_range("a list has no such item");
    return index;
  }

  /// How many items the list can hold without changing what another list sees.
  [[nodiscard]] size_t own_capacity() const {
    if (!has_block()) return kRoomBytes / sizeof(T);
    return block()->owners.load(std::memory_order_acquire) == 1 ? block()->capacity : 0;
  }

  [[gnu::noinline]] void move_to_block(size_t capacity) {
    if (capacity >= kHasBlock) throw std::bad_alloc();
    void* address = operator new(sizeof(Block) + capacity * sizeof(T));
    auto* made = new (address) Block{1, static_cast<std::uint32_t>(capacity)};
    std::memcpy(static_cast<void*>(made + 1), data(), size() * sizeof(T));
    if (has_block()) release(block());
    std::memcpy(room_.data(), static_cast<const void*>(&address), sizeof address);
    state_ |= kHasBlock;
  }

  [[gnu::noinline]] static void release(Block* block) {
    if (block->owners.fetch_sub(1, std::memory_order_acq_rel) == 1) operator delete(block);
  }

  alignas(Block*) std::array<std::byte, kRoomBytes> room_{};  ///< The items, or their block.
  std::uint32_t state_ = 0;                                   ///< The size, and kHasBlock.
};

}  // namespace shardkit
