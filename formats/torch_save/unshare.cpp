#include "formats/torch_save/unshare.hpp"

#include <unordered_map>
#include <unordered_set>

#include "formats/torch_save/flatten.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

class Unsharer {
 public:
  explicit Unsharer(Archive& archive) : document_(archive.document()), budget_(archive.budget()) {}

  void run(Value root) {
    for (const Leaf& leaf : flatten(root, {}, budget_)) {
      if (leaf.value.has_node()) leaves_.insert(&leaf.value.node());
    }
    if (is_copied(root)) replace_items(root, root);
  }

 private:
  [[nodiscard]] bool is_copied(Value value) const {
    return value.has_node() && !value.is(Kind::global) && !value.is(Kind::persistent) &&
           !leaves_.contains(&value.node());
  }

  /// Replaces the items of `copy`, which are those of `original`, by copies of them.
  void replace_items(Value original, Value copy) {
    // One level of a state dict can be several nodes: an object, its state and a dict in that.
    constexpr size_t kMostNodesPerLevel = 4;
    require_nesting(static_cast<int>(enclosing_.size() / kMostNodesPerLevel));
    budget_.spend(copy.items().size() + 1);
    enclosing_.emplace(&original.node(), copy);
    for (Value& item : copy.items()) {
      if (is_copied(item)) item = copy_of(item);
    }
    enclosing_.erase(&original.node());
  }

  Value copy_of(Value value) {
    // A dict whose attributes are its items refers to itself, and so must its copy.
    const auto enclosing = enclosing_.find(&value.node());
    if (enclosing != enclosing_.end()) return enclosing->second;
    const Value copy = document_.copy(value);
    replace_items(value, copy);
    return copy;
  }

  pickle::Document& document_;
  /// A copy of the archive's, which must still suffice for the caller's own flatten().
  WorkBudget budget_;
  std::unordered_set<const pickle::Node*> leaves_;
  /// The nodes that are being copied, each with its copy.
  std::unordered_map<const pickle::Node*, Value> enclosing_;
};

}  // namespace

void unshare_containers(Archive& archive) { Unsharer(archive).run(archive.root()); }

}  // namespace shardkit::torch_save
