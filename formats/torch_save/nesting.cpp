#include "formats/torch_save/nesting.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "formats/pickle/access.hpp"
#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/pickle/value_text.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

bool is_mapping(Value value) {
  // The pickle of an empty defaultdict or OrderedDict sets no items, so only its class tells.
  return items_of(value) != nullptr ||
         (value.is_object() && (value.is_named("defaultdict") ||
                                (value.is_named("OrderedDict") && value.arguments().empty())));
}

class Flattener {
 public:
  Flattener(NestingPath prefix, WorkBudget& budget, std::vector<EmptyContainer>* empty_containers,
            std::vector<DictOfClass>* dicts)
      : path_(std::move(prefix)),
        budget_(budget),
        empty_containers_(empty_containers),
        dicts_(dicts) {}

  std::vector<Leaf> run(Value root) {
    visit({.value = root});
    return std::move(leaves_);
  }

 private:
  static constexpr size_t kLeafCost = 64;
  static constexpr size_t kStepCost = 32;
  /// The budget is there to stop containers that are entered many times over. A leaf that is met
  /// for the first time has its own bytes in the pickle, so it pays only for an outsize path.
  static constexpr size_t kFreeOnFirstVisit = 1024;

  void visit(Leaf leaf, bool is_first_visit = true) {
    require_nesting(static_cast<int>(path_.size()));
    budget_.spend(1);
    const size_t leaves_before = leaves_.size();
    const bool is_dict = is_mapping(leaf.value);
    if (!is_dict || !enter_dict(leaf.value)) {
      // A key needs a name, also where the file holds a bare tensor or list.
      if (path_.empty()) path_.emplace_back(kBareRootKey);
      if (!is_entered_list(leaf.value, /*depth=*/0)) {
        spend_on_path(is_first_visit);
        leaf.path = path_;
        leaves_.push_back(std::move(leaf));
        return;
      }
      enter_list(leaf.value.items());
    } else if (dicts_ != nullptr && leaf.value.is_object()) {
      if (!path_.empty()) spend_on_path(is_first_visit);
      dicts_->push_back({path_, leaf.value, leaves_before, leaves_.size() - leaves_before});
    }
    if (empty_containers_ != nullptr && leaves_.size() == leaves_before && !path_.empty()) {
      spend_on_path(is_first_visit);
      empty_containers_->push_back({.path = path_, .is_list = !is_dict});
    }
  }

  /// A leaf becomes an entry, which costs far more memory than its few bytes of pickle.
  void spend_on_path(bool is_first_visit) {
    size_t key_bytes = path_.size() - 1;
    size_t cost = kLeafCost;
    for (const PathStep& step : path_) {
      key_bytes += step.text().size();
      cost += kStepCost + step.encoded_key().size();
    }
    require_key_length(key_bytes);
    cost += key_bytes;
    budget_.spend(is_first_visit ? cost - std::min(cost, kFreeOnFirstVisit) : cost);
  }

  void enter_list(pickle::Values& items) {
    const bool is_first_visit = entered_.insert(&items).second;
    for (size_t i = 0; i < items.size(); ++i) {
      enter(PathStep::position(static_cast<int64_t>(i)), items, i, is_first_visit);
    }
  }

  /// Returns false, with nothing added, if the dict's keys cannot serve as names. It then stays one
  /// object, which loses nothing.
  bool enter_dict(Value dict) {
    pickle::Values* items = items_of(dict);
    if (items == nullptr) return true;
    size_t text_keys = 0;
    size_t integer_keys = 0;
    for (size_t i = 0; i < items->size(); i += 2) {
      const Value key = (*items)[i];
      if (holds_storage(key)) return false;
      if (key.is(Kind::text)) ++text_keys;
      if (key.is(Kind::integer)) ++integer_keys;
    }
    const size_t leaves_before = leaves_.size();
    const size_t empty_before = empty_containers_ != nullptr ? empty_containers_->size() : 0;
    const size_t dicts_before = dicts_ != nullptr ? dicts_->size() : 0;
    const bool is_first_visit = entered_.insert(items).second;
    for (size_t i = 0; i < items->size(); i += 2) {
      enter(step_of_key((*items)[i]), *items, i + 1, is_first_visit);
    }
    // Keys of different types, such as 1 and "1", can be spelled alike.
    const bool has_one_key_type = std::max(text_keys, integer_keys) == items->size() / 2;
    if (has_one_key_type || are_distinct(std::span(leaves_).subspan(leaves_before))) return true;
    leaves_.resize(leaves_before);
    if (empty_containers_ != nullptr) empty_containers_->resize(empty_before);
    if (dicts_ != nullptr) dicts_->resize(dicts_before);
    return false;
  }

  /// An optimizer's own `state` has its parameters as keys.
  bool holds_storage(Value key) {
    budget_.spend(1);
    if (!key.has_node()) return false;
    bool found = false;
    pickle::for_each_persistent(key, budget_, [&](Value /*id*/) { found = true; });
    return found;
  }

  bool are_distinct(std::span<const Leaf> leaves) {
    std::set<std::string> keys;
    return std::all_of(leaves.begin(), leaves.end(), [&](const Leaf& leaf) {
      budget_.spend(leaf.path.size());
      return keys.insert(join_path(leaf.path)).second;
    });
  }

  void enter(PathStep step, pickle::Values& siblings, size_t position, bool is_first_visit) {
    path_.push_back(std::move(step));
    visit({.value = siblings[position], .siblings = &siblings, .position = position},
          is_first_visit);
    path_.pop_back();
  }

  PathStep step_of_key(Value key) {
    if (key.is(Kind::integer)) return PathStep::integer_key(key.integer());
    std::string text =
        key.is(Kind::text) ? std::string(key.text()) : pickle::to_repr(key, limits::kKeyBytes);
    budget_.spend(text.size());
    if (key.is(Kind::text)) return {std::move(text)};
    return PathStep::other_key(std::move(text), pickle::encode(key, budget_));
  }

  /// Whether `value` is a list that holds a tensor or a dict, directly or in a nested list.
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
  std::vector<DictOfClass>* dicts_;
  std::vector<Leaf> leaves_;
  std::unordered_set<const pickle::Values*> entered_;
};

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
  /// A copy of the archive's budget, which must still suffice for the caller's own flatten().
  WorkBudget budget_;
  std::unordered_set<const pickle::Node*> leaves_;
  /// The nodes that are being copied, each with its copy.
  std::unordered_map<const pickle::Node*, Value> enclosing_;
};

Kind kind_entered_by(const PathStep& step) { return step.enters_list() ? Kind::list : Kind::dict; }

[[noreturn]] void throw_nesting_clash(const Entry& entry) {
  throw_cannot_run("the nesting of {} clashes with another key's; leave one out or rename it",
                   quote(entry.key));
}

}  // namespace

pickle::Values* items_of(Value value) {
  if (!value.is_object()) return pickle::mapping_items(value);
  if (value.module() == "collections" && value.is_named("Counter") && !value.arguments().empty()) {
    return pickle::mapping_items(value.arguments()[0]);
  }
  // Protocols 0 and 1 make a subclass of dict as _reconstructor(its class, dict, its items).
  const bool is_reconstructed = value.is_named("_reconstructor") && value.arguments().size() == 3;
  if (is_reconstructed && value.arguments()[2].is(Kind::dict)) return &value.arguments()[2].items();
  const Value type = is_reconstructed ? value.arguments()[0] : value;
  // Protocol 2 gives UserDict its name in Python 2.
  const bool is_user_dict = type.is_named("UserDict") || type.is_named("IterableUserDict");
  const Value* data = is_user_dict ? pickle::find_attribute(value, "data") : nullptr;
  return pickle::mapping_items(data != nullptr ? *data : value);
}

std::vector<Leaf> flatten(Value root, const NestingPath& prefix, WorkBudget& budget,
                          std::vector<EmptyContainer>* empty_containers,
                          std::vector<DictOfClass>* dicts) {
  return Flattener(prefix, budget, empty_containers, dicts).run(root);
}

bool is_bare_root(Value root, std::span<const Leaf> leaves) {
  return !is_mapping(root) || (leaves.size() == 1 && leaves[0].siblings == nullptr);
}

void unshare_containers(Archive& archive) { Unsharer(archive).run(archive.root()); }

Value dict_key(pickle::Document& document, const PathStep& step) {
  if (step.kind() == PathStep::Kind::other_key) {
    return pickle::decode(document.keep(step.encoded_key()), document).root;
  }
  // Integer keys must stay integers. An optimizer silently ignores state under "0" in place of 0.
  return step.kind() == PathStep::Kind::integer_key ? pickle::integer(step.number())
                                                    : document.text(step.text());
}

void Nest::put(const Entry& entry, const NestingPath& path, Value value) {
  Value parent = root_;
  for (size_t depth = 0; depth < path.size(); ++depth) {
    if (!can_enter(parent, path[depth])) throw_nesting_clash(entry);
    const bool is_last = depth + 1 == path.size();
    const auto [place, is_new] = places_.try_emplace({&parent.node(), path[depth]});
    if (is_new) {
      place->second = make_room(parent, path[depth]);
      parent.items()[place->second] = is_last ? value : container(kind_entered_by(path[depth + 1]));
    } else if (is_last) {
      throw_nesting_clash(entry);
    }
    parent = parent.items()[place->second];
  }
}

void Nest::put(const EmptyContainer& empty) {
  Value parent = root_;
  for (const PathStep& step : std::span(empty.path).first(empty.path.size() - 1)) {
    if (!can_enter(parent, step)) return;
    const auto place = places_.find({&parent.node(), step});
    if (place == places_.end()) return;
    parent = parent.items()[place->second];
  }
  if (!can_enter(parent, empty.path.back())) return;
  const auto [place, is_new] = places_.try_emplace({&parent.node(), empty.path.back()});
  if (!is_new) return;
  place->second = make_room(parent, empty.path.back());
  parent.items()[place->second] = container(empty.is_list ? Kind::list : Kind::dict);
}

Value* Nest::find(std::span<const PathStep> path) {
  Value* value = &root_;
  for (const PathStep& step : path) {
    if (!can_enter(*value, step)) return nullptr;
    const auto place = places_.find({&value->node(), step});
    if (place == places_.end()) return nullptr;
    value = &value->items()[place->second];
  }
  return value->is(Kind::dict) && containers_.contains(&value->node()) ? value : nullptr;
}

Value Nest::container(Kind kind) {
  const Value value = document_.make(kind);
  containers_.insert(&value.node());
  return value;
}

bool Nest::can_enter(Value parent, const PathStep& step) const {
  return parent.is(kind_entered_by(step)) && containers_.contains(&parent.node());
}

size_t Nest::make_room(Value parent, const PathStep& step) {
  pickle::Values& items = parent.items();
  if (!step.enters_list()) {
    items.insert(items.end(), {dict_key(document_, step), Value()});
    return items.size() - 1;
  }
  const auto position = static_cast<size_t>(step.number());
  if (position >= items.size()) {
    budget_.spend(position - items.size());
    items.resize(position + 1);
  }
  return position;
}

}  // namespace shardkit::torch_save
