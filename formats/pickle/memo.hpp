/// The decoder's memo: the numbered slots in which a pickle keeps values for later use.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// Python memoizes nearly every value and fetches very few. This memo keeps only the slots that
/// may be fetched, which also tells the decoder which values stay unshared.
class Memo {
 public:
  /// Scans the pickle for the slots that it fetches.
  Memo(std::string_view pickled, int threads);

  /// Where the slot's value is kept; null if the pickle never fetches the slot.
  [[nodiscard]] std::optional<Value>* find(uint32_t slot) {
    if (slot < kShortSlots) return &short_values_[slot];
    if (is_in_gap(slot)) return nullptr;
    const Recent recent = recent_[hash(slot)];
    return recent.slot == slot ? &values_[recent.position] : search(slot);
  }

  /// The slot's value; null if the slot holds nothing.
  [[nodiscard]] const Value* fetch(uint32_t slot) {
    const std::optional<Value>* kept = find(slot);
    return kept != nullptr && kept->has_value() ? &**kept : nullptr;
  }

  /// The slot that MEMOIZE fills.
  [[nodiscard]] uint32_t next_slot() const { return next_slot_; }
  void note_filled(uint32_t slot) { next_slot_ = std::max(next_slot_, slot + 1); }

  /// Whether none of the slots that the next `count` MEMOIZEs fill is ever fetched, so that
  /// pass_over() can stand for them.
  [[nodiscard]] bool can_pass_over(uint32_t count) {
    // When find() returns null, it has set the gap to the one that holds the slot.
    return count == 0 || (find(next_slot_) == nullptr && count <= gap_end_ - next_slot_);
  }
  void pass_over(uint32_t count) { next_slot_ += count; }

 private:
  /// BINGET's one-byte operand reaches this many slots, all of which are kept.
  static constexpr uint32_t kShortSlots = 256;

  struct Recent {
    uint32_t slot = 0;
    uint32_t position = 0;
  };

  [[nodiscard]] bool is_in_gap(uint32_t slot) const {
    return slot >= gap_begin_ && slot < gap_end_;
  }
  [[nodiscard]] size_t hash(uint32_t slot) const {
    // Fibonacci hashing: the factor is 2^64 over the golden ratio, and the high bits mix best.
    constexpr std::uint64_t kFactor = 0x9e3779b97f4a7c15;
    return ((slot * kFactor) >> 40) & (recent_.size() - 1);
  }
  [[gnu::noinline]] std::optional<Value>* search(uint32_t slot);

  std::array<std::optional<Value>, kShortSlots> short_values_;
  std::vector<uint32_t> long_slots_;          ///< The other slots that may be fetched, sorted.
  std::vector<std::optional<Value>> values_;  ///< One for each of `long_slots_`.
  uint32_t next_slot_ = 0;
  /// Spares the search for the few slots, mostly names, that are fetched again and again.
  std::vector<Recent> recent_;
  // The gap is a run of slots that are never fetched, found by the latest search that failed. Slots
  // are filled in order, so the next one mostly lies in it too and needs no search.
  uint32_t gap_begin_ = 0;
  uint32_t gap_end_ = 0;
};

}  // namespace shardkit::pickle
