#include "formats/megatron/groups.hpp"

#include <algorithm>
#include <set>

#include "formats/pickle/access.hpp"

namespace shardkit::megatron {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr const char* kOptimizerItem = "optimizer";
constexpr const char* kGroupsItem = "param_groups";
constexpr const char* kStepItem = "step";
constexpr const char* kContentItem = "content_metadata";
constexpr const char* kFormItem = "distrib_optim_sharding_type";

Value boolean(bool value) { return {Kind::boolean, int64_t{value}}; }

double number_of(Value step) {
  return step.is(Kind::real) ? step.real() : static_cast<double>(step.integer());
}

/// One dict for each optimizer. Several stand under their numbers, and a lone one by itself.
pickle::Values optimizers_in(const CommonState& common) {
  const Value all = pickle::get_item(common.dict(), kOptimizerItem);
  const pickle::Values* items = pickle::mapping_items(all);
  if (items == nullptr || items->empty() || !(*items)[0].is(Kind::integer)) return {all};
  pickle::Values optimizers;
  for (size_t i = 1; i < items->size(); i += 2) optimizers.push_back((*items)[i]);
  return optimizers;
}

pickle::Values& groups_of(Value optimizer) {
  return pickle::get_item(pickle::get_item(optimizer, kOptimizerItem), kGroupsItem).sequence();
}

/// A copy of an optimizer's dict with other groups. Of equal groups it keeps the first.
Value with_groups(CommonState& common, Value optimizer, std::span<const Value> groups) {
  pickle::Document& document = common.document();
  const Value list = document.make(Kind::list);
  std::set<std::string> seen;
  for (const Value& group : groups) {
    const auto of_tensor = [](Value) { return std::string(); };
    if (seen.insert(pickle::fingerprint(group, of_tensor)).second) list.items().push_back(group);
  }
  const Value inner = document.copy(pickle::get_item(optimizer, kOptimizerItem));
  common.set(inner, kGroupsItem, list);
  const Value copy = document.copy(optimizer);
  common.set(copy, kOptimizerItem, inner);
  return copy;
}

/// Makes these the optimizers of the common state, and has it say `fully_reshardable`.
void set_optimizers(CommonState& common, std::span<const Value> optimizers) {
  pickle::Document& document = common.document();
  const Value numbered = document.make(Kind::dict);
  for (int64_t i = 0; i < std::ssize(optimizers); ++i) {
    common.set(optimizers[i], "param_state_sharding_type", document.text(kByParameter));
    numbered.items().insert(numbered.items().end(), {pickle::integer(i), optimizers[i]});
  }
  common.set(common.dict(), kOptimizerItem, optimizers.size() == 1 ? optimizers[0] : numbered);
  const Value* old = pickle::find_item(common.dict(), kContentItem);
  const Value content = old != nullptr && !old->is(Kind::none) ? *old : document.make(Kind::dict);
  common.set(content, kFormItem, document.text(kByParameter));
  common.set(content, "chained_optim_avoid_prefix", boolean(true));
  common.set(common.dict(), kContentItem, content);
}

/// Joins what the ranks of one optimizer saved. Stages may differ in their groups, and a fused Adam
/// counts no steps on a rank that has no parameters.
Value gather_optimizer(CommonState& common, const StateDict& stored, const Optimizer& ranks,
                       std::map<const Entry*, SavedObject>& objects, std::string_view name,
                       std::vector<CounterCopy>& steps) {
  const Value joined = common.document().make(Kind::dict);
  pickle::Values groups;
  std::optional<Value> step;
  for (const auto& [number, rank] : ranks) {
    for (const std::string item : {kOptimizerItem, "grad_scaler"}) {
      const auto object = rank.objects.find(item);
      if (object == rank.objects.end()) continue;
      const Value value = common.adopt(std::move(objects.at(object->second)));
      if (pickle::find_item(joined, item) == nullptr) common.set(joined, item, value);
      if (item != kOptimizerItem) continue;
      for (const Value& group : pickle::get_item(value, kGroupsItem).sequence()) {
        groups.push_back(group);
        const Value* own = pickle::find_item(group, kStepItem);
        if (own == nullptr || own->is(Kind::none) || rank.buffers.empty()) continue;
        step = *own;
        steps.push_back(
            {std::string(name), stored.file_of(object->second->chunks()[0]).name, number_of(*own)});
      }
    }
  }
  for (const Value& group : groups) {
    if (step) common.set(group, kStepItem, *step);
  }
  return with_groups(common, joined, groups);
}

}  // namespace

std::string_view stated_form(const CommonState& common) {
  const Value* content = pickle::find_item(common.dict(), kContentItem);
  const Value* form = content != nullptr ? pickle::find_item(*content, kFormItem) : nullptr;
  return form != nullptr && form->is(Kind::text) ? form->text() : "";
}

std::vector<CounterCopy> gather_groups(CommonState& common, const StateDict& stored,
                                       std::span<const Optimizer> optimizers, int threads) {
  std::vector<const Entry*> entries;
  for (const Optimizer& ranks : optimizers) {
    for (const auto& [number, rank] : ranks) {
      for (const auto& [name, entry] : rank.objects) entries.push_back(entry);
    }
  }
  std::vector<SavedObject> read = read_objects(stored, entries, threads);
  std::map<const Entry*, SavedObject> objects;
  for (size_t i = 0; i < entries.size(); ++i) objects.emplace(entries[i], std::move(read[i]));

  std::vector<CounterCopy> steps;
  pickle::Values joined;
  for (const Optimizer& ranks : optimizers) {
    const char* name = joined.empty() ? "the optimizer's step" : "the experts' step";
    joined.push_back(gather_optimizer(common, stored, ranks, objects, name, steps));
  }
  set_optimizers(common, joined);
  return steps;
}

void upgrade_groups(CommonState& common) {
  const pickle::Values optimizers = optimizers_in(common);
  for (const Value& optimizer : optimizers) {
    // PyTorch's Adam left each parameter's step here, by its number on rank 0. The groups have it
    // too.
    CommonState::erase(optimizer, "param_state");
    const auto has_step = [](Value group) {
      return pickle::find_item(group, kStepItem) != nullptr;
    };
    if (std::ranges::none_of(groups_of(optimizer), has_step)) {
      throw_cannot_run("its groups do not say what step the optimizer is at");
    }
  }
  set_optimizers(common, optimizers);
}

Experts experts_of(const CommonState& common) {
  return optimizers_in(common).size() > 1 ? Experts::apart : Experts::together;
}

void regroup(CommonState& common, Experts experts) {
  const pickle::Values saved = optimizers_in(common);
  if (saved.size() > 2) throw_cannot_run("it has {} optimizers", saved.size());
  // A job looks its groups up by their settings, and passes over those that it does not have.
  pickle::Values optimizers;
  for (const bool is_of_experts : {false, true}) {
    if (is_of_experts && experts == Experts::together) break;
    pickle::Values groups;
    for (const Value& optimizer : saved) {
      for (const Value& group : groups_of(optimizer)) {
        groups.push_back(common.document().copy(group));
        common.set(groups.back(), "is_expert_parallel", boolean(is_of_experts));
      }
    }
    optimizers.push_back(with_groups(common, saved[0], groups));
  }
  set_optimizers(common, optimizers);
}

}  // namespace shardkit::megatron
