#include "formats/rank_files/pickled_mesh.hpp"

#include "formats/pickle/access.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

/// The items of whichever of these attributes is a tuple or a list.
std::span<const pickle::Value> items_under(pickle::Value mesh,
                                           std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const pickle::Value* found = pickle::find_attribute(mesh, name);
    if (found != nullptr && found->is_sequence()) return found->items();
  }
  return {};
}

}  // namespace

Mesh axes_of(pickle::Value mesh) {
  Mesh axes{.sizes = torch_save::read_mesh_sizes(mesh)};
  const int64_t ranks = checked_volume(axes.sizes).value_or(0);
  if (axes.sizes.empty() || ranks < 1 || ranks > limits::kRanks) {
    throw_damage("its mesh has the sizes {}", format_shape(axes.sizes));
  }
  const std::span<const pickle::Value> names =
      items_under(mesh, {"_mesh_dim_names", "mesh_dim_names"});
  if (names.size() == axes.sizes.size()) {
    for (const pickle::Value& name : names) axes.names.emplace_back(name.text());
  }
  return axes;
}

Shape ranks_in(pickle::Value mesh) {
  Shape ranks;
  for (const pickle::Value& rank : items_under(mesh, {"_flatten_rank_map", "_flatten_mesh_list"})) {
    if (rank.integer() < 0 || rank.integer() >= limits::kRanks) {
      throw_damage("its mesh has the rank {}", rank.integer());
    }
    ranks.push_back(rank.integer());
  }
  return ranks;
}

std::vector<std::string> group_names_in(pickle::Value mesh) {
  std::vector<std::string> names;
  for (const pickle::Value& name : items_under(mesh, {"_dim_group_names"})) {
    names.emplace_back(name.text());
  }
  for (const pickle::Value& info : items_under(mesh, {"_dim_group_infos"})) {
    names.emplace_back(info.sequence(kGroupInfoSize)[kGroupName].text());
  }
  return names;
}

pickle::Value root_of(pickle::Value mesh) {
  for (const std::string_view name : {"_root_mesh", "_parent_mesh"}) {
    const pickle::Value* root = pickle::find_attribute(mesh, name);
    if (root != nullptr && root->is_object()) return *root;
  }
  return mesh;
}

}  // namespace shardkit::rank_files
