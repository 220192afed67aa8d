#include <algorithm>
#include <numeric>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/retarget.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::Kind;
using pickle::ObjectPart;
using pickle::Value;
using enum torch_save::ShardedState;

Value new_instance(pickle::Document& document, std::string_view module, std::string_view name,
                   pickle::Values arguments) {
  const Value type = document.make(Kind::global, {document.text(module), document.text(name)});
  return document.make(Kind::instance, {type, document.make(Kind::tuple, std::move(arguments))});
}

Value pickled_placement(pickle::Document& document, std::string_view module,
                        const Placement& placement) {
  std::string_view name = "Replicate";
  pickle::Values state;
  if (placement.dim) {
    name = "Shard";
    state = {document.text("dim"), pickle::integer(*placement.dim)};
  }
  if (placement.split_factor > 1) {
    name = "_StridedShard";
    state.insert(state.end(),
                 {document.text("split_factor"), pickle::integer(placement.split_factor)});
  }
  const Value object = new_instance(document, module, name, {});
  object.set_part(ObjectPart::state, document.make(Kind::dict, std::move(state)));
  return object;
}

/// For each sharded dim, the axes that cut it, from the outermost.
Value default_shard_order(pickle::Document& document, std::string_view module,
                          std::span<const Placement> placements) {
  std::map<int64_t, Shape> axes_by_dim;
  for (int64_t axis = 0; axis < std::ssize(placements); ++axis) {
    if (placements[axis].dim) axes_by_dim[*placements[axis].dim].push_back(axis);
  }
  const Value order = document.make(Kind::tuple);
  for (const auto& [dim, axes] : axes_by_dim) {
    order.items().push_back(
        new_instance(document, module, "ShardOrderEntry",
                     {pickle::integer(dim), document.integers(Kind::tuple, axes)}));
  }
  return order;
}

// Positions among the arguments of _rebuild_parameter, _rebuild_from_type_v2 and
// _rebuild_wrapper_subclass.
constexpr size_t kParameterData = 0;
constexpr size_t kFromTypeArguments = 2;
constexpr size_t kFromTypeState = 3;
constexpr size_t kWrapperDType = 1;
constexpr size_t kWrapperShape = 2;

/// `shape` in the form that `like` has: a torch.Size or a plain tuple.
Value size_like(pickle::Document& document, Value like, Dims shape) {
  const Value numbers = document.integers(Kind::tuple, shape);
  if (!like.is_object()) return numbers;
  const Value size = document.copy(like);
  size.set_part(ObjectPart::arguments, document.make(Kind::tuple, {numbers}));
  return size;
}

/// A copy of a DTensor's spec with other placements, and with the fields that follow from them.
Value spec_with_placements(pickle::Document& document, const torch_save::DTensorFields& parts,
                           std::span<const Placement> placements) {
  if (std::ranges::equal(placements, parts.placements)) return parts.spec;
  const std::span<const Value> old =
      pickle::shape_items(pickle::get_attribute(parts.spec, "placements"));
  const Value pickled = document.make(Kind::tuple);
  for (const Placement& placement : placements) {
    const auto same = std::ranges::find(parts.placements, placement);
    pickled.items().push_back(same != parts.placements.end()
                                  ? old[same - parts.placements.begin()]
                                  : pickled_placement(document, old[0].module(), placement));
  }
  ObjectEditor spec(document, parts.spec);
  constexpr const char* kStridedFlag = "use_strided_shard_as_shard_order";
  const bool order_is_in_strides =
      spec.find(kStridedFlag) != nullptr &&
      std::ranges::any_of(placements, [](const Placement& one) { return one.split_factor > 1; });
  spec.set("placements", pickled);
  spec.set(kStridedFlag, {Kind::boolean, int64_t{order_is_in_strides ? 1 : 0}});
  spec.set("shard_order", order_is_in_strides
                              ? Value()
                              : default_shard_order(document, parts.spec.module(), placements));
  return spec.result();
}

Value dtype_global(pickle::Document& document, DType dtype) {
  return document.make(Kind::global, {document.text("torch"), document.text(dtype_name(dtype))});
}

/// A copy of a TensorMeta or a TensorProperties with another dtype. Each has its dtype in a tuple.
Value with_dtype(pickle::Document& document, Value holder, DType dtype) {
  if (!holder.is_object()) return holder;
  const Value changed = document.copy(holder);
  for (const ObjectPart part : {ObjectPart::arguments, ObjectPart::state}) {
    if (!holder.part(part).is(Kind::tuple)) continue;
    changed.set_part(part, document.copy(holder.part(part)));
    for (Value& item : changed.part(part).items()) {
      if (item.is(Kind::global) && item.module() == "torch" && find_dtype(item.name())) {
        item = dtype_global(document, dtype);
      }
    }
  }
  return changed;
}

/// A copy of a pickled wrapper subclass with the entry's dtype and shape, and another state.
Value with_wrapper(pickle::Document& document, Value value, const Entry& entry, DType dtype,
                   Value state) {
  const Value changed = document.copy(value);
  changed.set_part(ObjectPart::arguments, document.copy(value.part(ObjectPart::arguments)));
  pickle::Values& arguments = changed.arguments();
  if (value.name().starts_with("_rebuild_parameter")) {
    arguments[kParameterData] =
        with_wrapper(document, arguments[kParameterData], entry, dtype, state);
    return changed;
  }
  arguments[kFromTypeArguments] = document.copy(arguments[kFromTypeArguments]);
  pickle::Values& wrapper = arguments[kFromTypeArguments].items();
  wrapper[kWrapperDType] = dtype_global(document, dtype);
  wrapper[kWrapperShape] = size_like(document, wrapper[kWrapperShape], entry.shape);
  arguments[kFromTypeState] = state;
  return changed;
}

}  // namespace

Box rows_of_shard(const Shape& shape, int count, int shard) {
  const Interval rows = torch_chunk(shape[0], count, shard);
  Box box = whole_box(shape);
  box.offsets[0] = rows.begin;
  box.sizes[0] = rows.size;
  return box;
}

DTensorFrame dtensor_frame(pickle::Document& document, Value value,
                           const torch_save::DTensorFields& parts, const Entry& entry, DType dtype,
                           std::span<const Placement> placements) {
  const Value meta = with_dtype(document, pickle::get_attribute(parts.spec, "tensor_meta"), dtype);
  const Value spec = ObjectEditor(document, spec_with_placements(document, parts, placements))
                         .set("tensor_meta", meta)
                         .set("_hash", {})
                         .result();
  const Value state =
      pickle::state_with(document, torch_save::as_foreign_tensor(value)->state, "_spec", spec);
  DTensorFrame frame{.value = with_wrapper(document, value, entry, dtype, state),
                     .mesh = pickle::find_attribute(spec, "mesh")};
  for (const Value& dict : pickle::state_dicts(state)) {
    if (frame.shard == nullptr) frame.shard = pickle::find_item(dict, "_local_tensor");
  }
  return frame;
}

void Retargeter::fill_dtensor(const DTensorFrame& frame, const Entry& entry, DType dtype,
                              const Box& box) {
  torch_save::PlainTensor local = torch_save::as_plain_tensor(*frame.shard).value();
  local.dtype = dtype;
  *frame.mesh = device_mesh(*frame.mesh);
  *frame.shard = archives_.tensor(document_, entry, box, std::move(local));
}

Value Retargeter::remote_device(Value like, int rank) {
  ObjectEditor remote(document_, like);
  remote.set("_rank", pickle::integer(rank));
  if (const Value* device = remote.find("_device")) {
    remote.set("_device", devices_.device_for(document_, *device, rank));
  }
  return remote.result();
}

Value Retargeter::sharded_tensor(Value value, const Entry& entry, DType dtype, int world_size) {
  const Value state = document_.copy(torch_save::as_foreign_tensor(value)->state);
  pickle::Values& parts = state.items();
  const Value old_shard = parts[kLocalShards].sequence(1)[0];
  const Value old_metadata = pickle::get_attribute(old_shard, "metadata");
  torch_save::PlainTensor local =
      torch_save::as_plain_tensor(pickle::get_attribute(old_shard, "tensor")).value();
  local.dtype = dtype;

  const Value shards = document_.make(Kind::list);
  const Value all_metadata = document_.make(Kind::list);
  const Value devices = document_.make(Kind::list);
  for (int rank = 0; rank < world_size; ++rank) {
    const Value device = remote_device(pickle::get_attribute(old_metadata, "placement"), rank);
    devices.items().push_back(device);
    const Box box = rows_of_shard(entry.shape, world_size, rank);
    if (box.sizes[0] == 0) continue;
    const Value metadata = ObjectEditor(document_, old_metadata)
                               .set_integers("shard_offsets", box.offsets)
                               .set_integers("shard_sizes", box.sizes)
                               .set("placement", device)
                               .result();
    all_metadata.items().push_back(metadata);
    if (rank != rank_) continue;
    shards.items().push_back(ObjectEditor(document_, old_shard)
                                 .set("tensor", archives_.tensor(document_, entry, box, local))
                                 .set("metadata", metadata)
                                 .result());
  }
  parts[kLocalShards] = shards;
  parts[kMetadata] =
      ObjectEditor(document_, parts[kMetadata])
          .set("shards_metadata", all_metadata)
          .set("size",
               size_like(document_, pickle::get_attribute(parts[kMetadata], "size"), entry.shape))
          .set("tensor_properties",
               with_dtype(document_, pickle::get_attribute(parts[kMetadata], "tensor_properties"),
                          dtype))
          .result();
  ObjectEditor group(document_, parts[kProcessGroup]);
  for (const char* name : {"local_rank", "global_rank"}) group.set(name, pickle::integer(rank_));
  for (const char* name : {"local_world_size", "global_world_size"}) {
    group.set(name, pickle::integer(world_size));
  }
  parts[kProcessGroup] = group.result();
  parts[kSpec] = ObjectEditor(document_, parts[kSpec])
                     .set("placements", devices)
                     .set("shards", all_metadata)
                     .result();
  return with_wrapper(document_, value, entry, dtype, state);
}

Value Retargeter::rank_tensor(Value like, const Shape& shape, const Shape& ranks) {
  const std::optional<torch_save::PlainTensor> old = torch_save::as_plain_tensor(like);
  const DType dtype = old && old->dtype == DType::int64 ? DType::int64 : DType::int32;
  std::string elements;
  for (const int64_t rank : ranks) {
    elements.append(reinterpret_cast<const char*>(&rank), element_bytes(dtype));
  }
  return archives_.literal_tensor(document_, {.dtype = dtype, .shape = shape}, std::move(elements));
}

Value Retargeter::mesh_layout(Value mesh, const NewMesh& changed) {
  const Shape sizes = changed.own_axes().sizes;
  const Shape strides_of_job = row_major_strides(changed.job.sizes);
  Shape strides;
  for (const size_t axis : changed.axes) strides.push_back(strides_of_job[axis]);
  ObjectEditor layout(document_, pickle::get_attribute(mesh, "_layout"));
  if (layout.find("axes") == nullptr) {
    return layout.set_integers("shape", sizes).set_integers("stride", strides).result();
  }
  const Value old_axis = torch_save::mesh_layouts(mesh).at(0);
  pickle::Values axes;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    // PyTorch keeps an axis of one rank in its shortest form, with no sizes at all.
    const size_t count = sizes[axis] > 1 ? 1 : 0;
    axes.push_back(ObjectEditor(document_, old_axis)
                       .set_integers("shape", {&sizes[axis], count})
                       .set_integers("stride", {&strides[axis], count})
                       .result());
  }
  return layout.set("axes", document_.make(Kind::tuple, std::move(axes))).result();
}

void Retargeter::set_axis_names(ObjectEditor& mesh, const NewMesh& changed) {
  pickle::Values names;
  for (const std::string& name : changed.own_axes().names) names.push_back(document_.text(name));
  for (const char* attribute : {"_mesh_dim_names", "mesh_dim_names"}) {
    const Value* old = mesh.find(attribute);
    if (old == nullptr || names.empty()) continue;
    mesh.set(attribute, document_.make(old->is(Kind::list) ? Kind::list : Kind::tuple, names));
  }
}

void Retargeter::set_groups(ObjectEditor& mesh, const NewMesh& changed) {
  if (group_names_in(mesh.result()).empty()) return;
  pickle::Values names;
  for (const size_t axis : changed.axes) {
    names.push_back(document_.text(changed.groups.name_of(changed.job, rank_, axis)));
  }
  if (const Value* old = mesh.find("_dim_group_names"); old != nullptr && old->is_sequence()) {
    mesh.set("_dim_group_names", document_.make(old->kind(), names));
  }
  const Value* old = mesh.find("_dim_group_infos");
  if (old == nullptr) return;
  const Value infos = document_.make(old->kind());
  for (size_t i = 0; i < names.size(); ++i) {
    const Value info = document_.copy(old->sequence(1)[0]);
    pickle::Values& fields = info.sequence(kGroupName);
    if (fields[kGroupTag].text().starts_with(kGroupTagPrefix)) {
      fields[kGroupTag] = document_.text(std::string(kGroupTagPrefix).append(names[i].text()));
    }
    fields[kGroupRanks] =
        document_.integers(Kind::list, peers_of(changed.job, rank_, {&changed.axes[i], 1}));
    if (fields.size() > kGroupName) fields[kGroupName] = names[i];
    infos.items().push_back(info);
  }
  mesh.set("_dim_group_infos", infos);
}

Value Retargeter::rebuild_mesh(Value old, const NewMesh& changed, Value root) {
  Shape all_ranks(changed.job.world_size());
  std::iota(all_ranks.begin(), all_ranks.end(), 0);
  const Shape own_ranks = peers_of(changed.job, rank_, changed.axes);
  ObjectEditor mesh(document_, old);
  if (const Value* ranks = mesh.find("mesh")) {
    mesh.set("mesh", rank_tensor(*ranks, changed.own_axes().sizes, own_ranks));
  }
  if (const Value* ranks = mesh.find("_rank_map")) {
    mesh.set("_rank_map", rank_tensor(*ranks, {std::ssize(all_ranks)}, all_ranks));
  }
  if (mesh.find("_layout") != nullptr) mesh.set("_layout", mesh_layout(old, changed));
  mesh.set_integers("_flatten_mesh_list", own_ranks).set_integers("_flatten_rank_map", all_ranks);
  mesh.set_integers("_coordinate_on_dim", changed.coordinate_of(rank_));
  mesh.set("_rank", pickle::integer(rank_));
  mesh.set("_root_mesh", root).set("_parent_mesh", root);
  // The meshes that were flattened from it have the old sizes, and no tensor needs them.
  mesh.set("_flatten_mapping", document_.make(Kind::dict));
  set_axis_names(mesh, changed);
  set_groups(mesh, changed);
  // A cached hash is stale now. Some versions mark "not computed yet" by None, which can stay, and
  // the others by having no such attribute.
  if (const Value* hash = mesh.find("_hash"); hash != nullptr && !hash->is(Kind::none)) {
    mesh.drop("_hash");
  }
  return mesh.result();
}

Value Retargeter::device_mesh(Value old) {
  const auto known = rebuilt_meshes_.find(&old.node());
  if (known != rebuilt_meshes_.end()) return known->second;
  const NewMesh& changed = meshes_.of(old);
  Value root;
  if (const Value old_root = root_of(old); changed.keeps_root && &old_root.node() != &old.node()) {
    const auto [known_root, is_new] = rebuilt_meshes_.try_emplace(&old_root.node());
    if (is_new) known_root->second = rebuild_mesh(old_root, meshes_.of(old_root), /*root=*/{});
    root = known_root->second;
  }
  const Value rebuilt = rebuild_mesh(old, changed, root);
  rebuilt_meshes_[&old.node()] = rebuilt;
  return rebuilt;
}

}  // namespace shardkit::rank_files
