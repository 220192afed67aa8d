/// Which rank holds which part of a tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// It works on a tensor whose chunks leave gaps or overlap too. Copies are cheap, and none needs
/// the checkpoint to stay open.
class ShardMap {
 public:
  /// Throws Error if `key` is no tensor, or its index is too damaged to tell its boxes.
  ShardMap(const Checkpoint& checkpoint, const std::string& key);

  /// A move is a copy too, so no map is ever empty.
  ShardMap(const ShardMap&) = default;
  ShardMap& operator=(const ShardMap&) = default;
  ~ShardMap() = default;

  /// The dims on which the tensor is cut, ascending.
  [[nodiscard]] const std::vector<std::size_t>& split_dims() const;

  /// Where chunks begin or end on `dim`, ascending, from 0 to the dim's size.
  [[nodiscard]] std::vector<std::int64_t> edges(std::size_t dim) const;

  /// The regions that no chunk holds, and those that two hold.
  [[nodiscard]] const std::vector<Box>& gaps() const;
  [[nodiscard]] const std::vector<Box>& overlaps() const;

  /// The rank of each chunk that holds the element, replicas aside. A sound tensor gives one.
  [[nodiscard]] std::vector<int> ranks_at(const Shape& element) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace shardkit
