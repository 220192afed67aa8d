#pragma once

#include <vector>

#include "formats/pickle/value.hpp"
#include "lib/base/limits.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::torch_save {

struct Leaf {
  NestingPath path;
  pickle::Value value;
  /// The items of the dict or list that holds it, and its place among them. Null for the root.
  std::vector<pickle::Value>* siblings = nullptr;
  size_t position = 0;
};

/// The leaves of a state dict as DCP 2.14 finds them: every dict is entered, and a list if it
/// holds a tensor or a dict. A dict whose keys are tensors, or spelled alike though of different
/// types, is a leaf. Paths begin with `prefix`. Throws a `limit` Fault on a cycle.
/// `empty_containers`, if given, gets the containers that hold no leaf, each after those inside it.
[[nodiscard]] std::vector<Leaf> flatten(pickle::Value root, const NestingPath& prefix,
                                        WorkBudget& budget,
                                        std::vector<EmptyContainer>* empty_containers = nullptr);

}  // namespace shardkit::torch_save
