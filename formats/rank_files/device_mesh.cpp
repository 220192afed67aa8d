#include "formats/rank_files/device_mesh.hpp"

#include <algorithm>
#include <numeric>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/editor.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/text/format.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::Kind;
using pickle::Value;

/// The positions in each tuple of a mesh's `_dim_group_infos`.
enum GroupInfo : size_t { kGroupTag, kGroupRanks, kGroupName, kGroupInfoSize };

Shape all_ranks(int world_size) {
  Shape ranks(world_size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// The names of a rank's process groups, by axis, in a mesh of `sizes`. They must be right, or a
/// collective on a loaded tensor would run in another group.
///
/// PyTorch numbers groups in the order in which it makes them, so the numbering starts at the same
/// number at every size. That number is taken from `old`, the names that rank 0 had. With
/// `reuses_default`, as in newer versions, an axis that spans the job uses the default group, "0".
std::vector<Value> group_names(pickle::Document& document, std::vector<Value> old,
                               const Shape& sizes, const Shape& coordinate, bool reuses_default) {
  if (sizes.size() == 1 || old.size() != sizes.size()) return old;
  const auto first =
      std::find_if(old.begin(), old.end(), [](const Value& name) { return !name.is_text("0"); });
  std::optional<int64_t> next = first == old.end() ? 1 : parse_integer(first->text());
  if (!next || *next > limits::kChunks) {
    throw_cannot_run(
        "the process groups of a mesh have names that cannot be told for another size");
  }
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

}  // namespace

Value MeshRetargeter::rank_tensor(Value like, const Shape& shape) {
  const std::optional<torch_save::PlainTensor> old = torch_save::as_plain_tensor(like);
  const DType dtype = old && old->dtype == DType::int64 ? DType::int64 : DType::int32;
  std::string elements;
  for (const int64_t rank : all_ranks(world_size_)) {
    elements.append(reinterpret_cast<const char*>(&rank), element_bytes(dtype));
  }
  return archives_.literal_tensor(document_, {.dtype = dtype, .shape = shape}, std::move(elements));
}

Value MeshRetargeter::retarget_layout(Value mesh, const Shape& sizes) {
  const Shape strides = row_major_strides(sizes);
  Editor layout(document_, pickle::get_attribute(mesh, "_layout"));
  if (layout.find("axes") == nullptr) {
    return layout.set_integers("shape", sizes).set_integers("stride", strides).result();
  }
  std::vector<Value> axes = torch_save::layout_parts(mesh);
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

Value MeshRetargeter::retarget(Value old, const Shape& sizes) {
  const auto [known, is_new] = meshes_.try_emplace({&old.node(), sizes});
  if (!is_new) return known->second;
  const Mesh target{.sizes = sizes};
  const Shape coordinate = target.coordinate_of(rank_);
  Editor mesh(document_, old);
  if (const Value* ranks = mesh.find("mesh")) mesh.set("mesh", rank_tensor(*ranks, sizes));
  if (const Value* ranks = mesh.find("_rank_map")) {
    mesh.set("_rank_map", rank_tensor(*ranks, {world_size_}));
  }
  if (mesh.find("_layout") != nullptr) mesh.set("_layout", retarget_layout(old, sizes));
  mesh.set_integers("_flatten_mesh_list", all_ranks(world_size_))
      .set_integers("_flatten_rank_map", all_ranks(world_size_));
  mesh.set_integers("_coordinate_on_dim", coordinate).set("_rank", pickle::integer(rank_));
  // The mesh that this one was sliced from has the old world size. This one spans the whole job,
  // so it can become a root itself.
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
    for (const Value& info : infos->sequence()) {
      names.push_back(info.sequence(kGroupInfoSize)[kGroupName]);
    }
    names = group_names(document_, std::move(names), sizes, coordinate, /*reuses_default=*/false);
    const Shape strides = row_major_strides(sizes);
    for (size_t axis = 0; axis < std::min(sizes.size(), groups.sequence().size()); ++axis) {
      Shape peers;
      for (int64_t i = 0; i < sizes[axis]; ++i) {
        peers.push_back(rank_ + (i - coordinate[axis]) * strides[axis]);
      }
      const Value info = document_.copy(groups.items()[axis]);
      std::vector<Value>& fields = info.sequence(kGroupInfoSize);
      fields[kGroupRanks] = document_.integers(Kind::list, peers);
      fields[kGroupName] = names[axis];
      groups.items()[axis] = info;
    }
    mesh.set("_dim_group_infos", groups);
  }
  // A cached hash is stale now. Some versions mark "not computed yet" by None, which can stay, and
  // the others by having no such attribute.
  if (const Value* hash = mesh.find("_hash"); hash != nullptr && !hash->is(Kind::none)) {
    mesh.drop("_hash");
  }
  known->second = mesh.result();
  return known->second;
}

}  // namespace shardkit::rank_files
