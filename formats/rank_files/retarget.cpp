#include "formats/rank_files/retarget.hpp"

#include <algorithm>
#include <numeric>

#include "formats/pickle/access.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/text/format.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::find_attribute;
using pickle::Kind;
using pickle::ObjectPart;
using pickle::Value;

[[noreturn]] void cannot_retarget(const Entry& entry, std::string_view why) {
  fail("{} cannot be written to rank files: {}; `shardkit convert --to dcp` can write it",
       quote(entry.key), why);
}

Shape all_ranks(int world_size) {
  Shape ranks(world_size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Changes those attributes of a copy of an object that it has; which they are depends on the
/// version.
class Editor {
 public:
  Editor(pickle::Document& document, Value object) : document_(document), object_(object) {}

  [[nodiscard]] Value result() const { return object_; }
  [[nodiscard]] const Value* find(std::string_view name) const {
    return find_attribute(object_, name);
  }

  Editor& set(std::string_view name, Value value) {
    if (find(name) != nullptr) object_ = pickle::object_with(document_, object_, name, value);
    return *this;
  }

  /// As a list or a tuple, whichever it was.
  Editor& set_integers(std::string_view name, Dims numbers) {
    const Value* old = find(name);
    return old == nullptr ? *this
                          : set(name, document_.integers(
                                          old->is(Kind::list) ? Kind::list : Kind::tuple, numbers));
  }

  void drop(std::string_view name) {
    if (set(name, {}).find(name) == nullptr) return;
    std::vector<Value>& items = object_.part(ObjectPart::state).items();
    const auto value = items.begin() + (find(name) - items.data());
    items.erase(value - 1, value + 1);
  }

 private:
  pickle::Document& document_;
  Value object_;
};

/// The names of a rank's process groups, by axis. PyTorch numbers groups as it makes them, so the
/// first number in `old`, rank 0's names, is the same at every size. With a stale name, a
/// collective on a loaded tensor would run in another group. Newer versions use the default group,
/// "0", for an axis that spans the job.
std::vector<Value> group_names(pickle::Document& document, std::vector<Value> old,
                               const Shape& sizes, const Shape& coordinate, bool reuses_default) {
  if (sizes.size() == 1 || old.size() != sizes.size()) return old;
  const auto first =
      std::find_if(old.begin(), old.end(), [](const Value& name) { return !name.is_text("0"); });
  std::optional<int64_t> next = first == old.end() ? 1 : parse_integer(first->text());
  if (!next || *next > limits::kChunks)
    fail("the process groups of a mesh have names that cannot be told for another size");
  std::vector<Value> names;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (reuses_default && sizes[axis] == volume(sizes)) {
      names.push_back(document.text("0"));
      continue;
    }
    // The groups of an axis are the rows of the mesh once that axis is swapped with the last.
    Box mesh = whole_box(sizes);
    Shape position = coordinate;
    std::swap(mesh.sizes[axis], mesh.sizes.back());
    std::swap(position[axis], position.back());
    const int64_t row = offset_in(mesh, row_major_strides(mesh.sizes), position) / sizes[axis];
    names.push_back(document.text(std::to_string(*next + row)));
    *next += volume(sizes) / sizes[axis];
  }
  return names;
}

Value size_like(pickle::Document& document, Value like, Dims shape) {
  const Value numbers = document.integers(Kind::tuple, shape);
  if (!like.is_object()) return numbers;
  const Value size = document.copy(like);
  size.set_part(ObjectPart::arguments, document.make(Kind::tuple, {numbers}));
  return size;
}

}  // namespace

Value Retargeter::dtype_global(DType dtype) {
  return document_.make(Kind::global, {document_.text("torch"), document_.text(dtype_name(dtype))});
}

/// A TensorMeta or a TensorProperties, each of which has its dtype in a tuple.
Value Retargeter::with_dtype(Value holder, DType dtype) {
  if (!holder.is_object()) return holder;
  const Value changed = document_.copy(holder);
  for (const ObjectPart part : {ObjectPart::arguments, ObjectPart::state}) {
    if (!holder.part(part).is(Kind::tuple)) continue;
    changed.set_part(part, document_.copy(holder.part(part)));
    for (Value& item : changed.part(part).items()) {
      if (item.is(Kind::global) && item.module() == "torch" && find_dtype(item.name()))
        item = dtype_global(dtype);
    }
  }
  return changed;
}

/// A copy of a pickled wrapper subclass with the entry's dtype and shape, and another state.
Value Retargeter::with_wrapper(Value value, const Entry& entry, DType dtype, Value state) {
  const Value changed = document_.copy(value);
  changed.set_part(ObjectPart::arguments, document_.copy(value.part(ObjectPart::arguments)));
  std::vector<Value>& arguments = changed.arguments();
  if (value.name().starts_with("_rebuild_parameter")) {
    arguments[0] = with_wrapper(arguments[0], entry, dtype, state);
    return changed;
  }
  arguments[2] = document_.copy(arguments[2]);
  arguments[2].items()[1] = dtype_global(dtype);
  arguments[2].items()[2] = size_like(document_, arguments[2].items()[2], entry.shape);
  arguments[3] = state;
  return changed;
}

Shape Retargeter::choose_mesh(const DTensorParts& parts, const Entry& entry) {
  const Value* root = find_attribute(parts.mesh, "_root_mesh");
  if (volume(parts.mesh_sizes) != old_world_size_)
    cannot_retarget(entry, "its mesh is only a part of the job's");
  if (root != nullptr && !root->is(Kind::none) && given_mesh_)
    cannot_retarget(entry, "its mesh is a slice of another");
  const auto shards = [](const Placement& placement) { return placement.dim.has_value(); };
  if (std::count_if(parts.placements.begin(), parts.placements.end(), shards) > 1) {
    cannot_retarget(entry, "it is sharded on several mesh axes");
  }
  if (given_mesh_) {
    if (given_mesh_->size() != parts.mesh_sizes.size())
      cannot_retarget(entry, "its mesh has another number of axes than the layout's");
    return *given_mesh_;
  }
  Shape sizes(parts.mesh_sizes.size(), 1);
  const auto sharded = std::find_if(parts.placements.begin(), parts.placements.end(), shards);
  const size_t axis =
      sharded != parts.placements.end() ? sharded - parts.placements.begin() : sizes.size() - 1;
  sizes.at(axis) = world_size_;
  lost_replicate_axis_ = lost_replicate_axis_ || parts.mesh_sizes[axis] != old_world_size_;
  return sizes;
}

Value Retargeter::rank_tensor(Value like, const Shape& shape) {
  const std::optional<torch_save::PlainTensor> old = torch_save::as_plain_tensor(like);
  const DType dtype = old && old->dtype == DType::int64 ? DType::int64 : DType::int32;
  std::string elements;
  for (const int64_t rank : all_ranks(world_size_))
    elements.append(reinterpret_cast<const char*>(&rank), element_bytes(dtype));
  return archives_.literal_tensor(document_, {.dtype = dtype, .shape = shape}, std::move(elements));
}

Value Retargeter::retarget_layout(Value mesh, const Shape& sizes) {
  const Shape strides = row_major_strides(sizes);
  Editor layout(document_, pickle::get_attribute(mesh, "_layout"));
  if (layout.find("axes") == nullptr)
    return layout.set_integers("shape", sizes).set_integers("stride", strides).result();
  std::vector<Value> axes = layout_parts(mesh);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    // PyTorch keeps an axis of one rank in its shortest form, with no sizes at all.
    const size_t count = sizes[axis] > 1 ? 1 : 0;
    axes[axis] = Editor(document_, axes[axis])
                     .set_integers("shape", {&sizes[axis], count})
                     .set_integers("stride", {&strides[axis], count})
                     .result();
  }
  return layout.set("axes", document_.make(Kind::tuple, std::move(axes))).result();
}

Value Retargeter::retarget_mesh(Value old, const Shape& sizes) {
  const auto [known, is_new] = meshes_.try_emplace({&old.node(), sizes});
  if (!is_new) return known->second;
  const Mesh target{.sizes = sizes};
  const Shape coordinate = target.coordinate_of(rank_);
  Editor mesh(document_, old);
  if (const Value* ranks = mesh.find("mesh")) mesh.set("mesh", rank_tensor(*ranks, sizes));
  if (const Value* ranks = mesh.find("_rank_map"))
    mesh.set("_rank_map", rank_tensor(*ranks, {world_size_}));
  if (mesh.find("_layout") != nullptr) mesh.set("_layout", retarget_layout(old, sizes));
  mesh.set_integers("_flatten_mesh_list", all_ranks(world_size_))
      .set_integers("_flatten_rank_map", all_ranks(world_size_));
  mesh.set_integers("_coordinate_on_dim", coordinate).set("_rank", pickle::integer(rank_));
  // A slice that spans the whole job stands for itself; what it was cut from is of the old size.
  mesh.set("_root_mesh", {}).set("_flatten_mapping", document_.make(Kind::dict));
  if (const Value* names = mesh.find("_dim_group_names");
      names != nullptr && names->is_sequence()) {
    const bool reuses_default = mesh.find("_layout") != nullptr;
    mesh.set("_dim_group_names",
             document_.make(names->kind(), group_names(document_, names->items(), sizes, coordinate,
                                                       reuses_default)));
  }
  if (const Value* infos = mesh.find("_dim_group_infos")) {
    const Value groups = document_.copy(*infos);
    std::vector<Value> names;
    for (const Value& info : infos->sequence()) names.push_back(info.sequence(3)[2]);
    names = group_names(document_, std::move(names), sizes, coordinate, /*reuses_default=*/false);
    const Shape strides = row_major_strides(sizes);
    for (size_t axis = 0; axis < std::min(sizes.size(), groups.sequence().size()); ++axis) {
      Shape peers;
      for (int64_t i = 0; i < sizes[axis]; ++i)
        peers.push_back(rank_ + (i - coordinate[axis]) * strides[axis]);
      groups.items()[axis] = document_.copy(groups.items()[axis]);
      groups.items()[axis].sequence(3)[1] = document_.integers(Kind::list, peers);
      groups.items()[axis].items()[2] = names[axis];
    }
    mesh.set("_dim_group_infos", groups);
  }
  // Some versions take a missing hash for "not computed yet", and the others None.
  if (const Value* hash = mesh.find("_hash"); hash != nullptr && !hash->is(Kind::none))
    mesh.drop("_hash");
  return known->second = mesh.result();
}

Value Retargeter::dtensor(Value value, const DTensorParts& parts, const Entry& entry, DType dtype,
                          std::span<const Placement> wanted) {
  const Shape sizes = choose_mesh(parts, entry);
  if (!wanted.empty() &&
      !std::equal(wanted.begin(), wanted.end(), parts.placements.begin(), parts.placements.end())) {
    cannot_retarget(entry, "the layout gives it other placements than the job that saved it");
  }
  const std::vector<Box> boxes =
      boxes_at(entry.shape, sizes, parts.placements, Mesh{.sizes = sizes}.coordinate_of(rank_));
  if (boxes.size() > 1) cannot_retarget(entry, "its strided shard is not contiguous");
  torch_save::PlainTensor local = parts.local;
  local.dtype = dtype;
  const Value spec =
      Editor(document_, parts.spec)
          .set("mesh", retarget_mesh(parts.mesh, sizes))
          .set("tensor_meta", with_dtype(pickle::get_attribute(parts.spec, "tensor_meta"), dtype))
          .set("_hash", {})
          .result();
  Value state =
      pickle::state_with(document_, torch_save::as_foreign_tensor(value)->state, "_spec", spec);
  state = pickle::state_with(document_, state, "_local_tensor",
                             archives_.tensor(document_, entry, boxes[0], std::move(local)));
  return with_wrapper(value, entry, dtype, state);
}

Value Retargeter::sharded_tensor(Value value, const Entry& entry, DType dtype) {
  const Value state = document_.copy(torch_save::as_foreign_tensor(value)->state);
  std::vector<Value>& parts = state.items();
  if (parts[kLocalShards].sequence().empty() || entry.split_dim != 0) {
    cannot_retarget(entry, "it is a ShardedTensor that is not split by rows from rank 0 on");
  }
  const Value old_shard = parts[kLocalShards].items()[0];
  const Value old_metadata = pickle::get_attribute(old_shard, "metadata");
  torch_save::PlainTensor local =
      torch_save::as_plain_tensor(pickle::get_attribute(old_shard, "tensor")).value();
  local.dtype = dtype;

  const Value shards = document_.make(Kind::list);
  const Value all_metadata = document_.make(Kind::list);
  const Value devices = document_.make(Kind::list);
  Box box = whole_box(entry.shape);
  for (int rank = 0; rank < world_size_; ++rank) {
    const Value device = Editor(document_, pickle::get_attribute(old_metadata, "placement"))
                             .set("_rank", pickle::integer(rank))
                             .result();
    devices.items().push_back(device);
    const Interval rows = torch_chunk(entry.shape[0], world_size_, rank);
    if (rows.size == 0) continue;
    box.offsets[0] = rows.begin;
    box.sizes[0] = rows.size;
    const Value metadata = Editor(document_, old_metadata)
                               .set_integers("shard_offsets", box.offsets)
                               .set_integers("shard_sizes", box.sizes)
                               .set("placement", device)
                               .result();
    all_metadata.items().push_back(metadata);
    if (rank != rank_) continue;
    shards.items().push_back(Editor(document_, old_shard)
                                 .set("tensor", archives_.tensor(document_, entry, box, local))
                                 .set("metadata", metadata)
                                 .result());
  }
  parts[kLocalShards] = shards;
  parts[kMetadata] =
      Editor(document_, parts[kMetadata])
          .set("shards_metadata", all_metadata)
          .set("size",
               size_like(document_, pickle::get_attribute(parts[kMetadata], "size"), entry.shape))
          .set("tensor_properties",
               with_dtype(pickle::get_attribute(parts[kMetadata], "tensor_properties"), dtype))
          .result();
  Editor group(document_, parts[kProcessGroup]);
  for (const char* name : {"local_rank", "global_rank"}) group.set(name, pickle::integer(rank_));
  for (const char* name : {"local_world_size", "global_world_size"})
    group.set(name, pickle::integer(world_size_));
  parts[kProcessGroup] = group.result();
  parts[kSpec] = Editor(document_, parts[kSpec])
                     .set("placements", devices)
                     .set("shards", all_metadata)
                     .result();
  return with_wrapper(value, entry, dtype, state);
}

}  // namespace shardkit::rank_files
