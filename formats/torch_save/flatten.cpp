#include "formats/torch_save/flatten.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/show.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// The keys and values of a dict, or of a standard Mapping that pickles one inside it; else null.
std::vector<Value>* items_of(Value value) {
  if (!value.is_object()) return pickle::mapping_items(value);
  if (value.module() == "collections" && value.is_named("Counter") && !value.arguments().empty()) {
    return pickle::mapping_items(value.arguments()[0]);
  }
  // Protocol 2 gives UserDict its name in Python 2.
  const bool is_user_dict = value.is_named("UserDict") || value.is_named("IterableUserDict");
  const Value* data = is_user_dict ? pickle::find_attribute(value, "data") : nullptr;
  return pickle::mapping_items(data != nullptr ? *data : value);
}

bool is_mapping(Value value) {
  // The pickle of an empty defaultdict or OrderedDict sets no items, so only its class tells.
  return items_of(value) != nullptr ||
         (value.is_object() && (value.is_named("defaultdict") ||
                                (value.is_named("OrderedDict") && value.arguments().empty())));
}

class Flattener {
 public:
  Flattener(NestingPath prefix, WorkBudget& budget, std::vector<EmptyContainer>* empty_containers)
      : path_(std::move(prefix)), budget_(budget), empty_containers_(empty_containers) {}

  std::vector<Leaf> run(Value root) {
    // A key needs a name, also where the file holds a bare tensor or list.
    if (path_.empty() && !is_mapping(root)) path_.emplace_back("value");
    visit({.value = root});
    return std::move(leaves_);
  }

 private:
  static constexpr size_t kLeafCost = 64;
  static constexpr size_t kStepCost = 32;

  void visit(Leaf leaf) {
    require_nesting(static_cast<int>(path_.size()));
    budget_.spend(1);
    const size_t leaves_before = leaves_.size();
    if (is_mapping(leaf.value)) {
      std::vector<Value>* items = items_of(leaf.value);
      for (size_t i = 0; items != nullptr && i < items->size(); i += 2) {
        enter(step_of_key((*items)[i]),
              {.value = (*items)[i + 1], .siblings = items, .position = i + 1});
      }
    } else if (is_entered_list(leaf.value, /*depth=*/0)) {
      std::vector<Value>& items = leaf.value.items();
      for (size_t i = 0; i < items.size(); ++i) {
        enter(PathStep::position(static_cast<int64_t>(i)),
              {.value = items[i], .siblings = &items, .position = i});
      }
    } else {
      const size_t key_bytes = join_path(path_).size();
      require_key_length(key_bytes);
      // A leaf becomes an entry, which costs far more memory than its few bytes of pickle.
      budget_.spend(key_bytes + kLeafCost + kStepCost * path_.size());
      leaf.path = path_;
      leaves_.push_back(std::move(leaf));
      return;
    }
    if (empty_containers_ != nullptr && leaves_.size() == leaves_before && !path_.empty()) {
      budget_.spend(join_path(path_).size() + kStepCost * path_.size());
      empty_containers_->push_back({.path = path_, .is_list = leaf.value.is(Kind::list)});
    }
  }

  void enter(PathStep step, Leaf leaf) {
    path_.push_back(std::move(step));
    visit(std::move(leaf));
    path_.pop_back();
  }

  PathStep step_of_key(Value key) {
    std::string text =
        key.is(Kind::text) ? std::string(key.text()) : pickle::to_repr(key, limits::kKeyBytes);
    budget_.spend(text.size());
    return key.is(Kind::integer) ? PathStep::integer_key(key.integer()) : PathStep(std::move(text));
  }

  /// Whether it is a list that holds a tensor or a dict, directly or in a nested list.
  bool is_entered_list(Value value, int depth) {
    if (!value.is(Kind::list)) return false;
    require_nesting(depth);
    budget_.spend(value.items().size() + 1);
    return std::any_of(value.items().begin(), value.items().end(), [&](const Value& item) {
      const bool is_tensor = item.is(Kind::call) && item.module().starts_with("torch.") &&
                             item.name().starts_with("_rebuild_");
      return is_tensor || is_mapping(item) || is_entered_list(item, depth + 1);
    });
  }

  NestingPath path_;
  WorkBudget& budget_;
  std::vector<EmptyContainer>* empty_containers_;
  std::vector<Leaf> leaves_;
};

}  // namespace

std::vector<Leaf> flatten(Value root, const NestingPath& prefix, WorkBudget& budget,
                          std::vector<EmptyContainer>* empty_containers) {
  return Flattener(prefix, budget, empty_containers).run(root);
}

}  // namespace shardkit::torch_save
