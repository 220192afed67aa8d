#pragma once

#include <unordered_map>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Builds a checkpoint's entries from files that each describe a part of them.
class EntryAssembler {
 public:
  explicit EntryAssembler(Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  /// The position of the entry with this key, which is added, without its chunks, if it is new.
  /// If `file` disagrees with an earlier one on its dtype or shape, that is reported.
  size_t declare(Entry entry, const std::string& file);

  /// A box that the entry has already makes a replica.
  void add_chunk(size_t entry, BoxView box, Chunk chunk);

 private:
  Checkpoint& checkpoint_;
  std::unordered_map<std::string, size_t> by_key_;
  /// From a hash of entry and box to the entry and chunk.
  std::unordered_multimap<size_t, std::pair<size_t, uint32_t>> by_box_;
};

}  // namespace shardkit
