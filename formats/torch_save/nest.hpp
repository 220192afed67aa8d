#pragma once

#include <map>
#include <set>

#include "formats/pickle/value.hpp"
#include "lib/base/limits.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::torch_save {

/// The key of a dict that a step leads through.
[[nodiscard]] pickle::Value dict_key(pickle::Document& document, const PathStep& step);

/// Builds nested dicts and lists from paths: the reverse of flatten().
class Nest {
 public:
  Nest(pickle::Document& document, size_t entry_count)
      : document_(document),
        root_(container(pickle::Kind::dict)),
        budget_(static_cast<int64_t>(entry_count), "the nesting") {}

  [[nodiscard]] pickle::Value root() const { return root_; }

  /// Throws Error if the entry's path clashes with another's.
  void put(const Entry& entry, pickle::Value value);

  /// Does nothing if its parent was left out or renamed, or its place is taken.
  void put(const EmptyContainer& empty);

 private:
  pickle::Value container(pickle::Kind kind);
  /// Whether `parent` was made by container(), and is of the kind that `step` leads into.
  [[nodiscard]] bool takes(pickle::Value parent, const PathStep& step) const;
  /// Adds a place for `step` to the parent's items, and returns its position among them. A list's
  /// missing positions become None, as in PyTorch.
  size_t make_room(pickle::Value parent, const PathStep& step);

  pickle::Document& document_;
  std::set<const pickle::Node*> containers_;
  pickle::Value root_;
  WorkBudget budget_;
  std::map<std::pair<const pickle::Node*, PathStep>, size_t> places_;
};

}  // namespace shardkit::torch_save
