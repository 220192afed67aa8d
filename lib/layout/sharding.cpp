#include "lib/layout/sharding.hpp"

#include <algorithm>
#include <set>

#include "lib/base/text.hpp"

namespace shardkit {

std::vector<size_t> split_dims(const Entry& entry) {
  // Empty chunks count only if the others show no cut. A tensor of one row on four ranks has three
  // empty chunks, and is still split by rows.
  for (const bool of_empty : {false, true}) {
    std::vector<size_t> dims;
    for (size_t dim = 0; dim < entry.boxes().ndim(); ++dim) {
      for (size_t i = 0; i < entry.boxes().size(); ++i) {
        if (entry.boxes()[i].begin(dim) == 0 || entry.boxes()[i].empty() != of_empty) continue;
        dims.push_back(dim);
        break;
      }
    }
    if (!dims.empty()) return dims;
  }
  return {};
}

std::string describe_sharding(const Entry& entry) {
  int64_t chunks = 0;
  for (size_t i = 0; i < entry.boxes().size(); ++i) chunks += entry.boxes()[i].empty() ? 0 : 1;
  if (chunks <= 1) return "whole";
  const std::vector<size_t> dims = split_dims(entry);
  if (dims.empty()) return count_of(chunks, "chunk");
  if (dims.size() == 1) return fmt::format("dim {} in {}", dims[0], chunks);
  std::vector<std::string> names;
  std::vector<std::string> counts;
  double cells = 1;
  for (const size_t dim : dims) {
    std::set<int64_t> cuts;
    for (size_t i = 0; i < entry.boxes().size(); ++i) {
      if (!entry.boxes()[i].empty()) cuts.insert(entry.boxes()[i].begin(dim));
    }
    names.push_back(std::to_string(dim));
    counts.push_back(std::to_string(cuts.size()));
    cells *= static_cast<double>(cuts.size());
  }
  if (cells != static_cast<double>(chunks)) return fmt::format("irregular in {}", chunks);
  return fmt::format("dims {} in {}", join(names, ","), join(counts, "x"));
}

int ranks_of(const StateDict& state_dict) {
  int ranks = state_dict.world_size().value_or(1);
  for (const Entry& entry : state_dict.entries()) {
    for_each_copy(entry, [&](ChunkRef chunk) { ranks = std::max(ranks, chunk.chunk().rank + 1); });
  }
  return ranks;
}

std::vector<RankLoad> loads_by_rank(std::span<const Entry> entries, int world_size) {
  std::vector<RankLoad> loads(world_size);
  for (const Entry& entry : entries) {
    for_each_copy(entry, [&](ChunkRef chunk) {
      loads[chunk.chunk().rank].bytes += entry.box_bytes(chunk.box());
      ++loads[chunk.chunk().rank].items;
    });
  }
  return loads;
}

}  // namespace shardkit
