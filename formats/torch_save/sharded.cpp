#include "formats/torch_save/sharded.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Value;

PlainTensor require_plain(Value value, const ForeignTensor& outer) {
  std::optional<PlainTensor> tensor = as_plain_tensor(value);
  if (!tensor || tensor->quantization) {
    throw_cannot_run("a {} whose shards are not plain tensors is not supported",
                     printable(outer.type));
  }
  if (tensor->dtype != outer.dtype) {
    throw_damage(Code::record_mismatch, "it is {}, but its shard is {}", dtype_name(outer.dtype),
                 dtype_name(tensor->dtype));
  }
  return std::move(*tensor);
}

Value state_item(Value state, std::string_view name) {
  const std::array<Value, 2> dicts = pickle::state_dicts(state);
  return pickle::get_item(pickle::find_item(dicts[0], name) != nullptr ? dicts[0] : dicts[1], name);
}

Placement read_placement(Value value) {
  if (value.name() == "Replicate") return {};
  if (value.name() != "Shard" && value.name() != "_StridedShard") {
    throw_cannot_run("a DTensor with the placement {} is not supported",
                     printable(pickle::full_name(value)));
  }
  const Value* factor = pickle::find_attribute(value, "split_factor");
  const Placement placement{pickle::get_field(value, "dim", 0).integer(),
                            factor != nullptr ? factor->integer() : 1};
  if (placement.split_factor < 1 || placement.split_factor > limits::kRanks) {
    throw_damage("it has the placement {}", to_string(placement));
  }
  return placement;
}

/// fully_shard cuts the pieces that tensor parallelism has already made, so the mesh's axes apply
/// from last to first, each as a plain Shard. On a dim that does not divide evenly, this gives
/// other boxes than the StridedShard that the DTensor records.
std::vector<Box> boxes_as_fully_shard_cuts(const Shape& shape, DTensorFields fields) {
  for (Placement& placement : fields.placements) placement.split_factor = 1;
  std::reverse(fields.placements.begin(), fields.placements.end());
  std::reverse(fields.mesh_sizes.begin(), fields.mesh_sizes.end());
  std::reverse(fields.coordinate.begin(), fields.coordinate.end());
  return boxes_at(shape, fields.mesh_sizes, fields.placements, fields.coordinate);
}

/// Whether the last two axes are FSDP's and tensor parallelism's, on the same dim of the tensor,
/// and all the others replicate.
bool is_fsdp_over_tp(const DTensorFields& fields) {
  const size_t count = fields.placements.size();
  if (count < 2) return false;
  const Placement& fsdp = fields.placements[count - 2];
  const Placement& tp = fields.placements[count - 1];
  return fsdp.split_factor > 1 && fsdp.dim == tp.dim &&
         fsdp.split_factor == fields.mesh_sizes.back() &&
         std::none_of(fields.placements.begin(), fields.placements.end() - 2,
                      [](const Placement& other) { return other.dim.has_value(); });
}

bool is_dtensor(const ForeignTensor& tensor) {
  return tensor.type.starts_with("torch.distributed.") && tensor.type.ends_with(".DTensor");
}

/// The boxes here assume that the axes which shard one dim cut it from the outermost in.
void require_default_shard_order(Value spec) {
  const Value* order = pickle::find_attribute(spec, "shard_order");
  if (order == nullptr || !order->is_sequence()) return;
  for (const Value& entry : order->items()) {
    if (!entry.is_named("ShardOrderEntry")) continue;
    if (!std::ranges::is_sorted(pickle::to_shape(pickle::get_field(entry, "mesh_dims", 1)))) {
      throw_cannot_run("a DTensor with a shard_order of its own is not supported");
    }
  }
}

/// Reads all of a DTensor's fields but its local tensor.
DTensorFields read_distribution(const ForeignTensor& tensor) {
  DTensorFields fields{.spec = state_item(tensor.state, "_spec")};
  require_default_shard_order(fields.spec);
  fields.mesh = pickle::get_attribute(fields.spec, "mesh");
  fields.mesh_sizes = read_mesh_sizes(fields.mesh);
  fields.coordinate = pickle::to_shape(pickle::get_attribute(fields.mesh, "_coordinate_on_dim"));
  for (const Value& placement :
       pickle::shape_items(pickle::get_attribute(fields.spec, "placements"))) {
    fields.placements.push_back(read_placement(placement));
  }
  fields.placements = normalize(fields.placements, tensor.shape.size());
  const size_t axes = fields.mesh_sizes.size();
  if (fields.placements.size() != axes || fields.coordinate.size() != axes ||
      !checked_volume(tensor.shape) || !checked_volume(fields.mesh_sizes) ||
      !within_bounds(Box{fields.coordinate, Shape(axes, 1)}, fields.mesh_sizes)) {
    throw_damage("its mesh {}, its coordinate {} and its placements do not agree",
                 format_shape(fields.mesh_sizes), format_shape(fields.coordinate));
  }
  return fields;
}

std::vector<Box> boxes_of(const Shape& shape, const DTensorFields& fields) {
  return is_fsdp_over_tp(fields)
             ? boxes_as_fully_shard_cuts(shape, fields)
             : boxes_at(shape, fields.mesh_sizes, fields.placements, fields.coordinate);
}

const pickle::Values& shards_of_sharded_tensor(const ForeignTensor& tensor) {
  return tensor.state.sequence(kShardedStateSize)[kLocalShards].sequence();
}

Box box_of_shard(Value shard) {
  const Value metadata = pickle::get_attribute(shard, "metadata");
  return {pickle::to_shape(pickle::get_attribute(metadata, "shard_offsets")),
          pickle::to_shape(pickle::get_attribute(metadata, "shard_sizes"))};
}

std::vector<LocalShard> dtensor_shards(const ForeignTensor& tensor, DTensorFields fields) {
  std::vector<Box> boxes = boxes_of(tensor.shape, fields);
  if (boxes.size() > 1) {
    throw_cannot_run("a DTensor whose strided shard is not contiguous is not supported");
  }
  if (BoxView(boxes[0]).empty() && volume(fields.local.shape) == 0) return {};
  std::vector<LocalShard> shards;
  shards.push_back({std::move(boxes[0]), std::move(fields.local)});
  return shards;
}

}  // namespace

Shape read_mesh_sizes(Value mesh) {
  if (const Value* ranks = pickle::find_attribute(mesh, "mesh")) {
    const std::optional<PlainTensor> tensor = as_plain_tensor(*ranks);
    if (!tensor) throw_damage("its mesh has no ranks");
    return tensor->shape;
  }
  // An axis that was flattened from several has a tuple of sizes.
  const auto product = [](Value sizes) {
    return sizes.is_sequence() ? checked_volume(pickle::to_shape(sizes)).value_or(0)
                               : sizes.integer();
  };
  const bool has_layout_for_each_axis =
      pickle::find_attribute(pickle::get_attribute(mesh, "_layout"), "axes") != nullptr;
  Shape sizes;
  for (const Value& layout : mesh_layouts(mesh)) {
    const Value shape = pickle::get_attribute(layout, "shape");
    if (has_layout_for_each_axis || !shape.is_sequence()) {
      sizes.push_back(product(shape));
    } else {
      for (const Value& axis : pickle::shape_items(shape)) sizes.push_back(product(axis));
    }
  }
  return sizes;
}

std::vector<Box> dtensor_boxes(const Shape& shape, const Shape& mesh_sizes,
                               const std::vector<Placement>& placements, const Shape& coordinate) {
  return boxes_of(shape,
                  {.mesh_sizes = mesh_sizes, .coordinate = coordinate, .placements = placements});
}

std::optional<Value> dtensor_spec(const ForeignTensor& tensor) {
  if (!is_dtensor(tensor)) return std::nullopt;
  return state_item(tensor.state, "_spec");
}

pickle::Values mesh_layouts(Value mesh) {
  const Value* layout = pickle::find_attribute(mesh, "_layout");
  if (layout == nullptr) return {};
  const Value* axes = pickle::find_attribute(*layout, "axes");
  if (axes == nullptr) return {*layout};
  require_ndim(axes->sequence().size());
  return axes->items();
}

std::optional<DTensorFields> as_dtensor(const ForeignTensor& tensor) {
  if (!is_dtensor(tensor)) return std::nullopt;
  PlainTensor local = require_plain(state_item(tensor.state, "_local_tensor"), tensor);
  DTensorFields fields = read_distribution(tensor);
  fields.local = std::move(local);
  return fields;
}

bool is_sharded_tensor(const ForeignTensor& tensor) {
  return tensor.type.starts_with("torch.distributed.") && tensor.type.ends_with(".ShardedTensor");
}

std::optional<std::vector<LocalShard>> local_shards(const ForeignTensor& tensor) {
  std::vector<LocalShard> shards;
  if (std::optional<DTensorFields> fields = as_dtensor(tensor)) {
    shards = dtensor_shards(tensor, std::move(*fields));
  } else if (is_sharded_tensor(tensor)) {
    for (const Value& shard : shards_of_sharded_tensor(tensor)) {
      LocalShard local{box_of_shard(shard),
                       require_plain(pickle::get_attribute(shard, "tensor"), tensor)};
      if (volume(local.box.sizes) != 0 || volume(local.tensor.shape) != 0) {
        shards.push_back(std::move(local));
      }
    }
  } else {
    return std::nullopt;
  }
  for (const LocalShard& shard : shards) {
    if (!has_ndim(shard.box, tensor.shape.size()) || shard.box.sizes != shard.tensor.shape) {
      throw_damage(Code::record_mismatch, "its shard has the shape {}, but should have {} of {}",
                   format_shape(shard.tensor.shape), format_shape(shard.box.sizes),
                   format_shape(tensor.shape));
    }
  }
  return shards;
}

std::optional<std::vector<Box>> held_boxes(const ForeignTensor& tensor) {
  if (is_dtensor(tensor)) return boxes_of(tensor.shape, read_distribution(tensor));
  if (!is_sharded_tensor(tensor)) return std::nullopt;
  std::vector<Box> boxes;
  for (const Value& shard : shards_of_sharded_tensor(tensor)) boxes.push_back(box_of_shard(shard));
  return boxes;
}

}  // namespace shardkit::torch_save
