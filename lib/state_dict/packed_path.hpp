#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "lib/state_dict/path.hpp"

namespace shardkit {

/// A path in little memory. Nearly every path joins to its entry's key, so only where that key is
/// cut needs to be kept.
class PackedPath {
 public:
  PackedPath() = default;
  PackedPath(NestingPath path, std::string_view key);

  [[nodiscard]] bool empty() const { return cuts_.empty() && !whole_; }
  /// `key` is the one that it was made with.
  [[nodiscard]] NestingPath unpack(std::string_view key) const;

 private:
  /// Two bytes a step: its kind and its length. A string holds a few of them without an allocation.
  std::string cuts_;
  std::shared_ptr<const NestingPath> whole_;  ///< For any other path.
};

}  // namespace shardkit
