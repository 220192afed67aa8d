#include "formats/torch_save/flatten.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/show.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

bool is_mapping(Value value) {
  return pickle::mapping_items(value) != nullptr ||
         (value.is_object() && value.name() == "OrderedDict" && value.arguments().empty());
}

class Flattener {
 public:
  Flattener(NestingPath prefix, WorkBudget& budget) : path_(std::move(prefix)), budget_(budget) {}

  std::vector<Leaf> run(Value root) {
    // A key needs a name, also where the file holds a bare tensor or list.
    if (path_.empty() && !is_mapping(root)) path_.emplace_back("value");
    visit({.value = root});
    return std::move(leaves_);
  }

 private:
  void visit(Leaf leaf) {
    require_nesting(static_cast<int>(path_.size()));
    budget_.spend(1 + leaf.integer_steps.size());
    if (is_mapping(leaf.value)) {
      std::vector<Value>* items = pickle::mapping_items(leaf.value);
      for (size_t i = 0; items != nullptr && i < items->size(); i += 2) {
        Leaf item{.value = (*items)[i + 1],
                  .siblings = items,
                  .position = i + 1,
                  .integer_steps = leaf.integer_steps};
        if ((*items)[i].is(Kind::integer)) item.integer_steps.push_back(path_.size());
        enter(key_text((*items)[i]), std::move(item));
      }
    } else if (is_entered_list(leaf.value, 0)) {
      std::vector<Value>& items = leaf.value.items();
      for (size_t i = 0; i < items.size(); ++i) {
        enter(static_cast<int64_t>(i), {.value = items[i],
                                        .siblings = &items,
                                        .position = i,
                                        .in_list = true,
                                        .integer_steps = leaf.integer_steps});
      }
    } else {
      const size_t key_bytes = join_path(path_).size();
      require_key_length(key_bytes);
      // A leaf becomes an entry, which costs far more memory than its few bytes of pickle.
      budget_.spend(key_bytes + 64 + 32 * path_.size());
      leaf.path = path_;
      leaves_.push_back(std::move(leaf));
    }
  }

  void enter(PathStep step, Leaf leaf) {
    path_.push_back(std::move(step));
    visit(std::move(leaf));
    path_.pop_back();
  }

  std::string key_text(Value key) {
    std::string text =
        key.is(Kind::text) ? std::string(key.text()) : pickle::to_repr(key, limits::kKeyBytes);
    budget_.spend(text.size());
    return text;
  }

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
  std::vector<Leaf> leaves_;
};

}  // namespace

std::vector<Leaf> flatten(Value root, const NestingPath& prefix, WorkBudget& budget) {
  return Flattener(prefix, budget).run(root);
}

}  // namespace shardkit::torch_save
