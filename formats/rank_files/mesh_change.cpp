#include "formats/rank_files/meshes.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

/// Spells a mesh as "dp=2,tp=4", as --mesh takes it.
std::string spell_mesh(const Mesh& mesh) {
  if (mesh.names.empty()) return format_shape(mesh.sizes);
  std::vector<std::string> axes;
  for (size_t axis = 0; axis < mesh.sizes.size(); ++axis) {
    axes.push_back(fmt::format("{}={}", printable(mesh.names[axis]), mesh.sizes[axis]));
  }
  return join(axes, ",");
}

std::optional<size_t> axis_called(const Mesh& mesh, const std::string& name) {
  const auto found = std::ranges::find(mesh.names, name);
  if (found == mesh.names.end()) return std::nullopt;
  return found - mesh.names.begin();
}

/// Whether `whole` has each axis of `slice`, in the same order and size.
bool is_slice_of(const Mesh& slice, const Mesh& whole) {
  std::optional<size_t> previous;
  for (size_t axis = 0; axis < slice.names.size(); ++axis) {
    const std::optional<size_t> found = axis_called(whole, slice.names[axis]);
    if (!found || found <= previous || whole.sizes[*found] != slice.sizes[axis]) return false;
    previous = found;
  }
  return previous.has_value();
}

/// An added axis replicates what FSDP shards, so it joins each slice that has the axis after it.
NewMesh change_slice(const Mesh& slice, const Mesh& old_root, const NewMesh& root) {
  NewMesh changed{.job = root.job, .groups = root.groups};
  bool has_next_axis = false;
  for (size_t axis = root.axes.size(); axis-- > 0;) {
    std::optional<size_t> in_slice;
    if (const std::optional<size_t> in_root = root.old_axes[axis]) {
      in_slice = axis_called(slice, old_root.names[*in_root]);
      has_next_axis = in_slice.has_value();
    }
    if (!has_next_axis) continue;
    changed.axes.insert(changed.axes.begin(), axis);
    changed.old_axes.insert(changed.old_axes.begin(), in_slice);
  }
  return changed;
}

}  // namespace

void throw_cannot_retarget(const std::string& key, std::string_view why) {
  throw_cannot_run(
      "{} cannot be written to rank files: {}; `shardkit convert --to dcp` can write it",
      quote(key), why);
}

Mesh NewMesh::own_axes() const {
  Mesh own;
  for (const size_t axis : axes) {
    own.sizes.push_back(job.sizes[axis]);
    if (!job.names.empty()) own.names.push_back(job.names[axis]);
  }
  return own;
}

Shape NewMesh::coordinate_of(int rank) const {
  const Shape in_job = job.coordinate_of(rank);
  Shape coordinate;
  for (const size_t axis : axes) coordinate.push_back(in_job[axis]);
  return coordinate;
}

std::vector<Placement> NewMesh::placements_for(const torch_save::DTensorFields& old) const {
  std::vector<Placement> placements(axes.size());
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (!old_axes[axis]) continue;
    placements[axis] = old.placements[*old_axes[axis]];
    Placement& placement = placements[axis];
    // fully_shard's split factor is the number of shards that the later axes make of the same dim.
    int64_t old_shards = 1;
    int64_t new_shards = 1;
    for (size_t later = axis + 1; placement.dim && later < axes.size(); ++later) {
      if (!old_axes[later] || old.placements[*old_axes[later]].dim != placement.dim) continue;
      old_shards *= old.mesh_sizes[*old_axes[later]];
      new_shards *= job.sizes[axes[later]];
    }
    if (placement.split_factor == old_shards) placement.split_factor = new_shards;
  }
  return placements;
}

MeshChanges::Identity MeshChanges::identity_of(pickle::Value mesh) {
  Mesh axes = axes_of(mesh);
  return {std::move(axes.sizes), std::move(axes.names), group_names_in(mesh)};
}

MeshChanges::OldMesh& MeshChanges::remember(pickle::Value mesh, const std::string& key) {
  const auto [known, is_new] = meshes_.try_emplace(identity_of(mesh));
  OldMesh& old = known->second;
  if (!is_new) return old;
  old.axes = axes_of(mesh);
  old.first_key = key;
  const Shape ranks = ranks_in(mesh);
  if (!std::ranges::is_sorted(ranks) || (ranks.empty() && !group_names_in(mesh).empty())) {
    throw_cannot_retarget(key, "its mesh has the ranks in an order of its own");
  }
  if (old.axes.world_size() == old_world_size_) {
    old.groups = GroupNamer(old.axes, group_names_in(mesh),
                            pickle::find_attribute(mesh, "_layout") != nullptr);
  }
  return old;
}

void MeshChanges::add(const torch_save::DTensorFields& parts, const Entry& entry) {
  OldMesh& mesh = remember(parts.mesh, entry.key);
  for (size_t axis = 0; axis < parts.placements.size(); ++axis) {
    if (parts.placements[axis].dim) mesh.sharded_axes.insert(axis);
  }
  const pickle::Value root = root_of(parts.mesh);
  if (&root.node() == &parts.mesh.node()) return;
  const Mesh whole = axes_of(root);
  if (whole.world_size() == old_world_size_ && is_slice_of(mesh.axes, whole)) {
    mesh.recorded_root = &remember(root, entry.key);
  }
}

MeshChanges::OldMesh& MeshChanges::find_root(OldMesh& mesh) {
  OldMesh* root = mesh.recorded_root != nullptr ? mesh.recorded_root : &mesh;
  // Older versions record no root, but another tensor may be on the whole mesh.
  for (auto& [identity, other] : meshes_) {
    if (other.axes.world_size() == old_world_size_ &&
        other.axes.sizes.size() > root->axes.sizes.size() && is_slice_of(root->axes, other.axes)) {
      root = &other;
    }
  }
  if (root->axes.world_size() != old_world_size_) {
    throw_cannot_retarget(mesh.first_key,
                          fmt::format("its mesh {} is only a part of the job's, and no mesh of all "
                                      "ranks in the files has those axes",
                                      spell_mesh(mesh.axes)));
  }
  return *root;
}

Mesh MeshChanges::mesh_for_world_size(const OldMesh& root, Findings& warnings) const {
  const Shape& old = root.axes.sizes;
  std::vector<size_t> sharded(root.sharded_axes.begin(), root.sharded_axes.end());
  if (sharded.size() > 1) std::erase_if(sharded, [&](size_t axis) { return old[axis] == 1; });
  const bool is_ambiguous = sharded.size() > 1 || root.has_smaller_slices ||
                            (sharded.empty() && !root.sharded_axes.empty());
  if (is_ambiguous) {
    if (layout_.world_size == old_world_size_) return root.axes;
    throw_cannot_run(
        "--world-size does not say how the mesh {} is to change; give the size of each axis with "
        "--mesh",
        spell_mesh(root.axes));
  }
  Mesh mesh{.sizes = Shape(old.size(), 1), .names = root.axes.names};
  const size_t axis = sharded.empty() ? old.size() - 1 : sharded[0];
  mesh.sizes[axis] = layout_.world_size;
  // verl builds the axis "ddp" only for a job with replicas, and loads no mesh but its own.
  if (has_verl_names_ && mesh.names == std::vector<std::string>{"ddp", "fsdp"} &&
      !root.sharded_axes.contains(0)) {
    mesh = {.sizes = {layout_.world_size}, .names = {"fsdp"}};
  }
  if (old[axis] != old_world_size_) {
    warnings.add(make_finding(
        Code::mesh_lost,
        {.message = fmt::format("the mesh {} had replicas, and is now {}; use --mesh for another",
                                spell_mesh(root.axes), spell_mesh(mesh))}));
  }
  return mesh;
}

void MeshChanges::match_by_names(const OldMesh& root, const Mesh& wanted, NewMesh& changed) {
  const auto refuse = [&](const std::string& why) {
    throw_cannot_run("--mesh {} does not fit the saved mesh {}: {}", spell_mesh(wanted),
                     spell_mesh(root.axes), why);
  };
  changed.job = wanted;
  const int64_t added = std::ssize(wanted.sizes) - std::ssize(root.axes.sizes);
  if (root.axes.names.empty() && added == 0) changed.job.names.clear();

  std::optional<size_t> previous;
  bool follows_sharded_axis = false;
  for (int64_t axis = 0; axis < std::ssize(wanted.sizes); ++axis) {
    std::optional<size_t> old = axis_called(root.axes, wanted.names[axis]);
    // Axes without names are matched from the innermost, since replicate axes come first.
    if (root.axes.names.empty() && axis >= added) old = axis - added;
    changed.old_axes.push_back(old);
    if (old && old <= previous) refuse("the axes cannot change their order");
    if (!old && follows_sharded_axis) {
      refuse(
          fmt::format("only a replicate axis can be added, before the sharded ones, and {} comes "
                      "after one",
                      quote(wanted.names[axis])));
    }
    if (!old) continue;
    previous = old;
    if (root.sharded_axes.contains(*old)) follows_sharded_axis = true;
  }
  for (const size_t axis : root.sharded_axes) {
    if (std::ranges::count(changed.old_axes, std::optional(axis)) > 0) continue;
    refuse(fmt::format(
        "tensors are sharded on the axis {}, so it cannot be dropped, though its size may be 1",
        root.axes.names.empty() ? std::to_string(axis) : quote(root.axes.names[axis])));
  }
}

NewMesh MeshChanges::change_root(const OldMesh& root, Findings& warnings) const {
  NewMesh changed{.job = root.axes, .groups = root.groups};
  const Mesh wanted = layout_.mesh ? *layout_.mesh : mesh_for_world_size(root, warnings);
  if (layout_.mesh ? matches_names_ : wanted.names != root.axes.names) {
    match_by_names(root, wanted, changed);
  } else {
    changed.job.sizes = wanted.sizes;
    if (changed.job.sizes.size() != root.axes.sizes.size()) {
      throw_cannot_retarget(root.first_key,
                            "its mesh has another number of axes than the layout's, which only "
                            "--mesh can change");
    }
    for (size_t axis = 0; axis < root.axes.sizes.size(); ++axis) {
      changed.old_axes.emplace_back(axis);
    }
  }
  for (size_t axis = 0; axis < changed.job.sizes.size(); ++axis) changed.axes.push_back(axis);

  if (const std::string why = root.groups.why_names_may_be_wrong(changed.job); !why.empty()) {
    const std::string_view outcome =
        may_be_of_fsdp1_
            ? "The files may be FSDP1's, which gathers over these groups as it loads, so with "
              "wrong names it fails or loads wrong weights"
            : "FSDP2 loads and trains all the same, and needs them only to gather a loaded tensor";
    warnings.add(make_finding(
        may_be_of_fsdp1_ ? Code::guessed_groups : Code::group_names,
        {.message =
             fmt::format("the names of the process groups of the mesh {} cannot be known: {}. {}",
                         spell_mesh(changed.job), why, outcome)}));
  }
  return changed;
}

void MeshChanges::decide(Findings& warnings) {
  std::vector<std::pair<OldMesh*, OldMesh*>> with_roots;
  for (auto& [identity, mesh] : meshes_) with_roots.emplace_back(&mesh, &find_root(mesh));
  for (const auto& [mesh, root] : with_roots) {
    if (mesh == root) continue;
    if (mesh->axes.world_size() < old_world_size_) root->has_smaller_slices = true;
    for (const size_t axis : mesh->sharded_axes) {
      root->sharded_axes.insert(axis_called(root->axes, mesh->axes.names[axis]).value());
    }
  }
  for (const auto& [mesh, root] : with_roots) {
    if (mesh == root) mesh->changed = change_root(*root, warnings);
  }
  for (const auto& [mesh, root] : with_roots) {
    if (mesh != root) mesh->changed = change_slice(mesh->axes, root->axes, root->changed);
    if (mesh->changed.axes.empty()) {
      throw_cannot_retarget(mesh->first_key, "the new mesh has none of the axes that it lies on");
    }
  }
  for (const auto& [mesh, root] : with_roots) {
    mesh->changed.keeps_root = mesh->recorded_root == root;
  }
}

const NewMesh& MeshChanges::of(pickle::Value mesh) const {
  return meshes_.at(identity_of(mesh)).changed;
}

Mesh MeshChanges::job_mesh() const {
  Mesh largest;
  for (const auto& [identity, mesh] : meshes_) {
    if (mesh.changed.job.sizes.size() > largest.sizes.size()) largest = mesh.changed.job;
  }
  return largest.sizes.empty() ? layout_.mesh.value_or(Mesh{.sizes = {layout_.world_size}})
                               : largest;
}

}  // namespace shardkit::rank_files
