#include "formats/torch_save/absent_data.hpp"

#include <algorithm>
#include <unordered_set>

#include "formats/torch_save/sharded.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/coverage.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Value;

/// Whether `matches` accepts `root` or any container, class or object that it reaches.
bool reaches_any(Value root, WorkBudget& budget, const std::function<bool(Value)>& matches) {
  std::unordered_set<const pickle::Node*> seen;
  std::vector<Value> pending{root};
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value.has_node() || !seen.insert(&value.node()).second) continue;
    if (matches(value)) return true;
    budget.spend(value.items().size() + 1);
    pending.insert(pending.end(), value.items().begin(), value.items().end());
  }
  return false;
}

bool makes_meta_tensor(Value value) { return value.is_named("_rebuild_meta_tensor_no_storage"); }

bool is_sharded_class(Value global) {
  return global.is_named("DTensor") || global.is_named("ShardedTensor");
}

/// A part of the tensor that this rank does not hold, if it is a sharded one and there is any.
std::optional<Box> find_gap(const ForeignTensor& tensor, WorkBudget& budget) {
  constexpr size_t kBoxCost = 64;
  const std::optional<std::vector<Box>> held = held_boxes(tensor);
  if (!held) return std::nullopt;
  if (!checked_volume(tensor.shape)) throw_damage("its shape is {}", format_shape(tensor.shape));
  budget.spend(kBoxCost * held->size());
  BoxList boxes(tensor.shape.size());
  for (const Box& box : *held) {
    if (has_ndim(box, tensor.shape.size())) boxes.push_back(box);
  }
  const Coverage coverage = find_coverage(tensor.shape, boxes);
  return coverage.gaps.empty() ? std::nullopt : std::optional(coverage.gaps[0]);
}

}  // namespace

void report_meta_tensors(StateDictBuilder& builder, Importer& importer,
                         std::span<const Leaf> leaves) {
  Archive& archive = importer.archive();
  if (std::none_of(archive.globals().begin(), archive.globals().end(), makes_meta_tensor)) return;
  std::vector<std::string> keys;
  for (const Leaf& leaf : leaves) {
    if (reaches_any(leaf.value, archive.budget(), makes_meta_tensor)) {
      keys.push_back(join_path(leaf.path));
    }
  }
  if (keys.empty()) return;
  Finding finding = make_finding(
      Code::no_data,
      {.file = importer.file().name,
       .message = "tensors that were on the meta device have no values: " + summarize_keys(keys)});
  builder.report(std::move(finding), {.keys = std::move(keys)});
}

bool holds_sharded_tensor(Archive& archive, Value value) {
  return std::ranges::any_of(archive.globals(), is_sharded_class) &&
         reaches_any(value, archive.budget(), is_sharded_class);
}

void report_partial_tensors(StateDictBuilder& builder, Importer& importer,
                            std::span<const Leaf> leaves) {
  Archive& archive = importer.archive();
  if (std::none_of(archive.globals().begin(), archive.globals().end(), is_sharded_class)) return;
  importer.for_each_leaf(leaves, [&](const Leaf& leaf) {
    reaches_any(leaf.value, archive.budget(), [&](Value value) {
      const std::optional<ForeignTensor> tensor = as_foreign_tensor(value);
      const std::optional<Box> gap = tensor ? find_gap(*tensor, archive.budget()) : std::nullopt;
      if (!gap) return false;
      builder.report(make_finding(
          Code::gap,
          {.key = join_path(leaf.path),
           .file = importer.file().name,
           .message = fmt::format("the file has only one rank's shards, and lacks {} of the shape "
                                  "{}; the other ranks' files are needed",
                                  format_box(*gap), format_shape(tensor->shape)),
           .region = gap}));
      return true;
    });
  });
}

}  // namespace shardkit::torch_save
