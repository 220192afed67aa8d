#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/base/errors.hpp"

namespace shardkit {

[[nodiscard]] inline size_t hash_text(std::string_view text) {
  return std::hash<std::string_view>()(text);
}

/// Finds the items of some list by their hashes. It holds only positions, in one flat table, so the
/// items may move, and a million of them cost no million allocations as in std::unordered_map.
class PositionIndex {
 public:
  PositionIndex() = default;
  explicit PositionIndex(size_t expected) { reserve(expected); }

  void reserve(size_t count) {
    if (2 * count >= slots_.size()) grow(count);
  }

  /// Returns the position that has this hash and that `matches` accepts.
  template <class Matches>
  [[nodiscard]] std::optional<size_t> find(size_t hash, const Matches& matches) const {
    if (slots_.empty()) return std::nullopt;
    const uint32_t position = slots_[place_of(hash, matches)].position;
    return position != kFree ? std::optional<size_t>(position) : std::nullopt;
  }

  /// As find(), but if nothing matches, it adds `position` and returns that.
  template <class Matches>
  size_t find_or_add(size_t hash, size_t position, const Matches& matches) {
    reserve(count_ + 1);
    Slot& slot = slots_[place_of(hash, matches)];
    if (slot.position == kFree) {
      slot = {static_cast<uint32_t>(hash), static_cast<uint32_t>(position)};
      ++count_;
    }
    return slot.position;
  }

 private:
  static constexpr uint32_t kFree = ~uint32_t{0};

  struct Slot {
    uint32_t hash = 0;
    uint32_t position = kFree;
  };

  [[gnu::noinline]] void grow(size_t count) {
    constexpr size_t kLeastSlots = 16;
    const std::vector<Slot> old = std::exchange(
        slots_, std::vector<Slot>(std::max(std::bit_ceil(2 * count + 1), kLeastSlots)));
    for (const Slot& slot : old) {
      if (slot.position != kFree) slots_[place_of(slot.hash, [](size_t) { return false; })] = slot;
    }
  }

  /// The index of the slot that matches, or else of the free slot where the item belongs.
  template <class Matches>
  [[nodiscard]] size_t place_of(size_t hash, const Matches& matches) const {
    const auto short_hash = static_cast<uint32_t>(hash);
    for (size_t place = short_hash;; ++place) {
      place &= slots_.size() - 1;
      const Slot& slot = slots_[place];
      if (slot.position == kFree || (slot.hash == short_hash && matches(slot.position))) {
        return place;
      }
    }
  }

  std::vector<Slot> slots_;
  size_t count_ = 0;
};

/// Numbers distinct addresses from 0, in the order in which they are added.
class AddressIndex {
 public:
  [[nodiscard]] std::optional<size_t> find(const void* address) const {
    return index_.find(hash_of(address),
                       [&](size_t other) { return addresses_[other] == address; });
  }
  [[nodiscard]] bool contains(const void* address) const { return find(address).has_value(); }

  /// Returns false if the address has been added before.
  bool add(const void* address) {
    // Long steps spare most of the moving, and such an index is seldom kept for long.
    if (addresses_.size() == addresses_.capacity()) {
      addresses_.reserve(4 * addresses_.size() + 3);
      index_.reserve(addresses_.capacity());
    }
    const auto is_it = [&](size_t other) { return addresses_[other] == address; };
    if (index_.find_or_add(hash_of(address), addresses_.size(), is_it) < addresses_.size()) {
      return false;
    }
    addresses_.push_back(address);
    return true;
  }

 private:
  static size_t hash_of(const void* address) {
    // Fibonacci hashing: the factor is 2^64 over the golden ratio, and the high bits mix best.
    constexpr std::uint64_t kFactor = 0x9e3779b97f4a7c15;
    return (reinterpret_cast<std::uintptr_t>(address) * kFactor) >> 32;
  }

  PositionIndex index_;
  std::vector<const void*> addresses_;
};

}  // namespace shardkit
