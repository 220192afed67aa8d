#include "formats/rank_files/device_mesh.hpp"

#include <numeric>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/editor.hpp"
#include "formats/rank_files/pickled_mesh.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::Kind;
using pickle::Value;

}  // namespace

Value MeshRetargeter::rank_tensor(Value like, const Shape& shape, const Shape& ranks) {
  const std::optional<torch_save::PlainTensor> old = torch_save::as_plain_tensor(like);
  const DType dtype = old && old->dtype == DType::int64 ? DType::int64 : DType::int32;
  std::string elements;
  for (const int64_t rank : ranks) {
    elements.append(reinterpret_cast<const char*>(&rank), element_bytes(dtype));
  }
  return archives_.literal_tensor(document_, {.dtype = dtype, .shape = shape}, std::move(elements));
}

Value MeshRetargeter::retarget_layout(Value mesh, const NewMesh& changed) {
  const Shape sizes = changed.own_axes().sizes;
  const Shape strides_of_job = row_major_strides(changed.job.sizes);
  Shape strides;
  for (const size_t axis : changed.axes) strides.push_back(strides_of_job[axis]);
  Editor layout(document_, pickle::get_attribute(mesh, "_layout"));
  if (layout.find("axes") == nullptr) {
    return layout.set_integers("shape", sizes).set_integers("stride", strides).result();
  }
  const Value pattern = torch_save::layout_parts(mesh).at(0);
  std::vector<Value> axes;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    // PyTorch keeps an axis of one rank in its shortest form, with no sizes at all.
    const size_t count = sizes[axis] > 1 ? 1 : 0;
    axes.push_back(Editor(document_, pattern)
                       .set_integers("shape", {&sizes[axis], count})
                       .set_integers("stride", {&strides[axis], count})
                       .result());
  }
  return layout.set("axes", document_.make(Kind::tuple, std::move(axes))).result();
}

void MeshRetargeter::set_axis_names(Editor& mesh, const NewMesh& changed) {
  std::vector<Value> names;
  for (const std::string& name : changed.own_axes().names) names.push_back(document_.text(name));
  for (const char* attribute : {"_mesh_dim_names", "mesh_dim_names"}) {
    const Value* old = mesh.find(attribute);
    if (old == nullptr || names.empty()) continue;
    mesh.set(attribute, document_.make(old->is(Kind::list) ? Kind::list : Kind::tuple, names));
  }
}

void MeshRetargeter::set_groups(Editor& mesh, const NewMesh& changed) {
  if (group_names_in(mesh.result()).empty()) return;
  std::vector<Value> names;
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
    std::vector<Value>& fields = info.sequence(kGroupInfoSize);
    if (fields[kGroupTag].text().starts_with("ptd:")) {
      fields[kGroupTag] = document_.text(std::string("ptd:").append(names[i].text()));
    }
    fields[kGroupRanks] =
        document_.integers(Kind::list, peers_of(changed.job, rank_, {&changed.axes[i], 1}));
    fields[kGroupName] = names[i];
    infos.items().push_back(info);
  }
  mesh.set("_dim_group_infos", infos);
}

Value MeshRetargeter::rebuild(Value old, const NewMesh& changed, Value root) {
  Shape all_ranks(changed.job.world_size());
  std::iota(all_ranks.begin(), all_ranks.end(), 0);
  const Shape own_ranks = peers_of(changed.job, rank_, changed.axes);
  Editor mesh(document_, old);
  if (const Value* ranks = mesh.find("mesh")) {
    mesh.set("mesh", rank_tensor(*ranks, changed.own_axes().sizes, own_ranks));
  }
  if (const Value* ranks = mesh.find("_rank_map")) {
    mesh.set("_rank_map", rank_tensor(*ranks, {std::ssize(all_ranks)}, all_ranks));
  }
  if (mesh.find("_layout") != nullptr) mesh.set("_layout", retarget_layout(old, changed));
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

Value MeshRetargeter::retarget(Value old) {
  const auto known = meshes_.find(&old.node());
  if (known != meshes_.end()) return known->second;
  const NewMesh& changed = changes_.of(old);
  Value root;
  if (const Value old_root = root_of(old); changed.keeps_root && &old_root.node() != &old.node()) {
    const auto [known_root, is_new] = meshes_.try_emplace(&old_root.node());
    if (is_new) known_root->second = rebuild(old_root, changes_.of(old_root), /*root=*/{});
    root = known_root->second;
  }
  const Value rebuilt = rebuild(old, changed, root);
  meshes_[&old.node()] = rebuilt;
  return rebuilt;
}

}  // namespace shardkit::rank_files
