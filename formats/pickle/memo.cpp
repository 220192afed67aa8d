#include "formats/pickle/memo.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <limits>

#include "formats/pickle/opcodes.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"

namespace shardkit::pickle {
namespace {

constexpr size_t kScannedBlockBytes = 4 * kMiB;
constexpr size_t kMostRecentSlots = 1 << 18;

void sort_unique(std::vector<uint32_t>& slots) {
  std::sort(slots.begin(), slots.end());
  slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
}

/// The operands, from `least` up, of the LONG_BINGETs that start in one block of the pickle. Any
/// byte that looks like the opcode counts as one: a false match only keeps a slot in vain.
std::vector<uint32_t> scan_block(std::string_view pickled, size_t block, uint32_t least) {
  const size_t begin = block * kScannedBlockBytes;
  const std::string_view bytes = pickled.substr(begin, kScannedBlockBytes + sizeof(uint32_t));
  const char opcode = static_cast<char>(Op::long_binget);
  std::vector<uint32_t> slots;
  // A small hash table of the slots met lately, which drops most repeats before the sort.
  std::vector<uint32_t> seen(std::bit_ceil(bytes.size() / 512));
  for (size_t at = bytes.find(opcode);
       at != std::string_view::npos && at + sizeof(uint32_t) < bytes.size();
       at = bytes.find(opcode, at + 1)) {
    const auto slot = load<uint32_t>(&bytes[at + 1]);
    // Filling a slot takes at least one byte of the pickle, so a slot whose number exceeds the
    // position of its fetch is a false match.
    if (slot < least || slot - least > begin + at) continue;
    uint32_t& latest = seen[slot & (seen.size() - 1)];
    if (latest != slot) slots.push_back(slot);
    latest = slot;
  }
  sort_unique(slots);
  return slots;
}

/// The operands, from `least` up, of protocol 0's GETs, each of which is a line of digits.
std::vector<uint32_t> scan_text_fetches(std::string_view pickled, uint32_t least) {
  const char opcode = static_cast<char>(Op::get);
  std::vector<uint32_t> slots;
  for (size_t at = pickled.find(opcode); at != std::string_view::npos;
       at = pickled.find(opcode, at + 1)) {
    uint32_t slot = 0;
    std::from_chars(pickled.data() + at + 1, pickled.data() + pickled.size(), slot);
    if (slot >= least) slots.push_back(slot);
  }
  return slots;
}

std::vector<uint32_t> scan_fetched_slots(std::string_view pickled, uint32_t least, int threads) {
  const bool has_protocol = pickled.starts_with(static_cast<char>(Op::proto));
  if (has_protocol && pickled.size() <= kScannedBlockBytes) return scan_block(pickled, 0, least);
  std::vector<std::vector<uint32_t>> by_block(ceil_div(std::ssize(pickled), kScannedBlockBytes));
  parallel_for(by_block.size(), threads,
               [&](int, size_t block) { by_block[block] = scan_block(pickled, block, least); });
  if (!has_protocol) by_block.push_back(scan_text_fetches(pickled, least));
  std::vector<uint32_t> slots;
  for (const std::vector<uint32_t>& some : by_block) {
    slots.insert(slots.end(), some.begin(), some.end());
  }
  sort_unique(slots);
  return slots;
}

}  // namespace

Memo::Memo(std::string_view pickled, int threads)
    : long_slots_(scan_fetched_slots(pickled, kShortSlots, threads)),
      values_(long_slots_.size()),
      recent_(std::bit_ceil(std::min<size_t>(4 * long_slots_.size(), kMostRecentSlots))) {}

std::optional<Value>* Memo::search(uint32_t slot) {
  const auto found = std::lower_bound(long_slots_.begin(), long_slots_.end(), slot);
  if (found == long_slots_.end() || *found != slot) {
    gap_begin_ = slot;
    gap_end_ = found == long_slots_.end() ? std::numeric_limits<uint32_t>::max() : *found;
    return nullptr;
  }
  const auto position = static_cast<uint32_t>(found - long_slots_.begin());
  recent_[hash(slot)] = {slot, position};
  return &values_[position];
}

}  // namespace shardkit::pickle
