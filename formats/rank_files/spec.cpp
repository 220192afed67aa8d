#include "formats/rank_files/spec.hpp"

#include <algorithm>

#include "formats/rank_files/editor.hpp"

namespace shardkit::rank_files {
namespace {

pickle::Value new_instance(pickle::Document& document, std::string_view module,
                           std::string_view name, std::vector<pickle::Value> arguments) {
  const pickle::Value type =
      document.make(pickle::Kind::global, {document.text(module), document.text(name)});
  return document.make(pickle::Kind::instance,
                       {type, document.make(pickle::Kind::tuple, std::move(arguments))});
}

pickle::Value pickled_placement(pickle::Document& document, std::string_view module,
                                const Placement& placement) {
  std::string_view name = "Replicate";
  std::vector<pickle::Value> state;
  if (placement.dim) {
    name = "Shard";
    state = {document.text("dim"), pickle::integer(*placement.dim)};
  }
  if (placement.split_factor > 1) {
    name = "_StridedShard";
    state.insert(state.end(),
                 {document.text("split_factor"), pickle::integer(placement.split_factor)});
  }
  const pickle::Value object = new_instance(document, module, name, {});
  object.set_part(pickle::ObjectPart::state, document.make(pickle::Kind::dict, std::move(state)));
  return object;
}

/// For each sharded dim, the axes that cut it, from the outermost.
pickle::Value default_shard_order(pickle::Document& document, std::string_view module,
                                  std::span<const Placement> placements) {
  std::map<int64_t, Shape> axes_by_dim;
  for (int64_t axis = 0; axis < std::ssize(placements); ++axis) {
    if (placements[axis].dim) axes_by_dim[*placements[axis].dim].push_back(axis);
  }
  const pickle::Value order = document.make(pickle::Kind::tuple);
  for (const auto& [dim, axes] : axes_by_dim) {
    order.items().push_back(
        new_instance(document, module, "ShardOrderEntry",
                     {pickle::integer(dim), document.integers(pickle::Kind::tuple, axes)}));
  }
  return order;
}

}  // namespace

pickle::Value spec_with_placements(pickle::Document& document,
                                   const torch_save::DTensorParts& parts,
                                   std::span<const Placement> placements) {
  if (std::ranges::equal(placements, parts.placements)) return parts.spec;
  const std::span<const pickle::Value> old =
      pickle::shape_items(pickle::get_attribute(parts.spec, "placements"));
  const pickle::Value pickled = document.make(pickle::Kind::tuple);
  for (const Placement& placement : placements) {
    const auto same = std::ranges::find(parts.placements, placement);
    pickled.items().push_back(same != parts.placements.end()
                                  ? old[same - parts.placements.begin()]
                                  : pickled_placement(document, old[0].module(), placement));
  }
  Editor spec(document, parts.spec);
  constexpr const char* kStridedFlag = "use_strided_shard_as_shard_order";
  const bool order_is_in_strides =
      spec.find(kStridedFlag) != nullptr &&
      std::ranges::any_of(placements, [](const Placement& one) { return one.split_factor > 1; });
  spec.set("placements", pickled);
  spec.set(kStridedFlag, {pickle::Kind::boolean, int64_t{order_is_in_strides ? 1 : 0}});
  spec.set("shard_order", order_is_in_strides
                              ? pickle::Value()
                              : default_shard_order(document, parts.spec.module(), placements));
  return spec.result();
}

}  // namespace shardkit::rank_files
