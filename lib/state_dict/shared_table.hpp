#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/huge_pages.hpp"

namespace shardkit {

/// A numbered list that only grows. A copy shares the items so far, and then grows by itself.
template <class T>
class SharedTable {
 public:
  [[nodiscard]] size_t size() const { return size_; }

  const T& operator[](size_t number) const {
    const Block* block = &blocks_.back();
    while (number < block->first) --block;
    return (*block->items)[number - block->first];
  }

  /// Returns the item's number.
  uint32_t add(T item) {
    own_items().push_back(std::move(item));
    ++size_;
    return static_cast<uint32_t>(size_ - 1);
  }

  /// Makes room for the first `count` items, if there are none yet.
  void reserve(size_t count) {
    if (size_ == 0) reserve_huge(own_items(), count);
  }

 private:
  struct Block {
    size_t first = 0;
    std::shared_ptr<std::vector<T>> items;
  };

  /// A block that another table can see never changes, so new items then start a block.
  std::vector<T>& own_items() {
    if (blocks_.empty() || blocks_.back().items.use_count() > 1) {
      blocks_.push_back({size_, std::make_shared<std::vector<T>>()});
    }
    return *blocks_.back().items;
  }

  std::vector<Block> blocks_;
  size_t size_ = 0;
};

}  // namespace shardkit
