#pragma once

#include <string_view>
#include <unordered_set>

#include "lib/transform/transforms.hpp"

namespace shardkit {

/// Which stored entries of a part the options leave in. A check that compares entries with each
/// other goes by the stored keys, and reports only what concerns these.
class Selection {
 public:
  /// The view must be readable, and its state dicts must outlive the selection.
  explicit Selection(const PartView& view) : has_all_(view.shown == view.stored) {
    if (has_all_) return;
    for (const Entry& entry : view.shown->entries()) keys_.insert(entry.stored_key());
  }

  [[nodiscard]] bool has(const Entry& stored) const {
    return has_all_ || keys_.contains(stored.key);
  }

 private:
  bool has_all_;
  std::unordered_set<std::string_view> keys_;
};

}  // namespace shardkit
