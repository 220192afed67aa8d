#include "formats/rank_files/retarget.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/editor.hpp"
#include "formats/rank_files/spec.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::Kind;
using pickle::ObjectPart;
using pickle::Value;
using enum torch_save::ShardedState;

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

}  // namespace

Value Retargeter::dtype_global(DType dtype) {
  return document_.make(Kind::global, {document_.text("torch"), document_.text(dtype_name(dtype))});
}

/// A copy of a TensorMeta or a TensorProperties with another dtype. Each has its dtype in a tuple.
Value Retargeter::with_dtype(Value holder, DType dtype) {
  if (!holder.is_object()) return holder;
  const Value changed = document_.copy(holder);
  for (const ObjectPart part : {ObjectPart::arguments, ObjectPart::state}) {
    if (!holder.part(part).is(Kind::tuple)) continue;
    changed.set_part(part, document_.copy(holder.part(part)));
    for (Value& item : changed.part(part).items()) {
      if (item.is(Kind::global) && item.module() == "torch" && find_dtype(item.name())) {
        item = dtype_global(dtype);
      }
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
    arguments[kParameterData] = with_wrapper(arguments[kParameterData], entry, dtype, state);
    return changed;
  }
  arguments[kFromTypeArguments] = document_.copy(arguments[kFromTypeArguments]);
  std::vector<Value>& wrapper = arguments[kFromTypeArguments].items();
  wrapper[kWrapperDType] = dtype_global(dtype);
  wrapper[kWrapperShape] = size_like(document_, wrapper[kWrapperShape], entry.shape);
  arguments[kFromTypeState] = state;
  return changed;
}

Value Retargeter::dtensor(Value value, const torch_save::DTensorParts& parts, const Entry& entry,
                          DType dtype, std::span<const Placement> wanted) {
  const NewMesh& mesh = job_.meshes.of(parts.mesh);
  const std::vector<Placement> placements = mesh.placements_for(parts);
  // A layout file has a placement for each axis of the job, also those that a slice lacks.
  std::vector<Placement> in_job(mesh.job.sizes.size());
  for (size_t i = 0; i < placements.size(); ++i) in_job[mesh.axes[i]] = placements[i];
  if (!wanted.empty() && !std::ranges::equal(wanted, in_job)) {
    throw_cannot_retarget(entry.key,
                          "the layout gives it other placements than the job that saved it");
  }
  const std::vector<Box> boxes = torch_save::dtensor_boxes(entry.shape, mesh.own_axes().sizes,
                                                           placements, mesh.coordinate_of(rank_));
  if (boxes.size() > 1) throw_cannot_retarget(entry.key, "its strided shard is not contiguous");
  torch_save::PlainTensor local = parts.local;
  local.dtype = dtype;
  const Value spec =
      Editor(document_, spec_with_placements(document_, parts, placements))
          .set("mesh", meshes_.retarget(parts.mesh))
          .set("tensor_meta", with_dtype(pickle::get_attribute(parts.spec, "tensor_meta"), dtype))
          .set("_hash", {})
          .result();
  Value state =
      pickle::state_with(document_, torch_save::as_foreign_tensor(value)->state, "_spec", spec);
  state = pickle::state_with(document_, state, "_local_tensor",
                             archives_.tensor(document_, entry, boxes[0], std::move(local)));
  return with_wrapper(value, entry, dtype, state);
}

Value Retargeter::remote_device(Value like, int rank) {
  Editor remote(document_, like);
  remote.set("_rank", pickle::integer(rank));
  if (const Value* device = remote.find("_device")) {
    remote.set("_device", job_.devices.device_for(document_, *device, rank));
  }
  return remote.result();
}

Value Retargeter::sharded_tensor(Value value, const Entry& entry, DType dtype) {
  const Value state = document_.copy(torch_save::as_foreign_tensor(value)->state);
  std::vector<Value>& parts = state.items();
  if (parts[kLocalShards].sequence().empty() || entry.traits().split_dim != 0) {
    throw_cannot_retarget(entry.key,
                          "it is a ShardedTensor that is not split by rows from rank 0 on");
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
  for (int rank = 0; rank < job_.world_size; ++rank) {
    const Value device = remote_device(pickle::get_attribute(old_metadata, "placement"), rank);
    devices.items().push_back(device);
    const Interval rows = torch_chunk(entry.shape[0], job_.world_size, rank);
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
  for (const char* name : {"local_world_size", "global_world_size"}) {
    group.set(name, pickle::integer(job_.world_size));
  }
  parts[kProcessGroup] = group.result();
  parts[kSpec] = Editor(document_, parts[kSpec])
                     .set("placements", devices)
                     .set("shards", all_metadata)
                     .result();
  return with_wrapper(value, entry, dtype, state);
}

}  // namespace shardkit::rank_files
