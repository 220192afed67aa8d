#include <fmt/ranges.h>

// The plain functions need no provider or configuration file, so they also work linked statically.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/meshes.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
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

int64_t checked_rank(int64_t rank) {
  if (rank < 0 || rank >= limits::kRanks) throw_damage("its mesh has the rank {}", rank);
  return rank;
}

/// PyTorch 2.1 lists a mesh's ranks only in a tensor, whose data is not in the pickle. They follow
/// from the saving rank's groups, which are the lines through its place along each axis. Returns
/// none unless the mesh has one axis or the result is all ranks of a job.
Shape ranks_from_groups(pickle::Value mesh) {
  const std::span<const pickle::Value> groups = items_under(mesh, {"_dim_group_infos"});
  const std::span<const pickle::Value> coordinate = items_under(mesh, {"_coordinate_on_dim"});
  const Shape sizes = axes_of(mesh).sizes;
  if (groups.size() != sizes.size() || coordinate.size() != sizes.size()) return {};
  Shape ranks;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    Shape line;
    for (const pickle::Value& rank : groups[axis].sequence(kGroupName)[kGroupRanks].sequence()) {
      line.push_back(checked_rank(rank.integer()));
    }
    const int64_t place = coordinate[axis].integer();
    if (std::ssize(line) != sizes[axis] || place < 0 || place >= sizes[axis]) return {};
    if (axis == 0) ranks = {line[place]};
    Shape more;
    for (const int64_t rank : ranks) {
      for (const int64_t peer : line) more.push_back(rank + peer - line[place]);
    }
    ranks = std::move(more);
  }
  Shape sorted = ranks;
  std::ranges::sort(sorted);
  return sizes.size() == 1 || !first_hole(sorted) ? ranks : Shape();
}

constexpr std::string_view kDefaultGroup = "0";

std::string hashed_group_name(const Mesh& mesh, int rank, size_t axis, int64_t count) {
  std::string text;
  for (const int64_t peer : peers_of(mesh, rank, {&axis, 1})) text += std::to_string(peer) + "_";
  text += std::to_string(count);
  SHA_CTX state;
  std::array<unsigned char, SHA_DIGEST_LENGTH> digest{};
  SHA1_Init(&state);
  SHA1_Update(&state, text.data(), text.size());
  SHA1_Final(digest.data(), &state);
  return fmt::format("{:02x}", fmt::join(digest, ""));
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
    ranks.push_back(checked_rank(rank.integer()));
  }
  return ranks.empty() ? ranks_from_groups(mesh) : ranks;
}

std::vector<std::string> group_names_in(pickle::Value mesh) {
  std::vector<std::string> names;
  for (const pickle::Value& name : items_under(mesh, {"_dim_group_names"})) {
    names.emplace_back(name.text());
  }
  for (const pickle::Value& info : items_under(mesh, {"_dim_group_infos"})) {
    const pickle::Values& fields = info.sequence(kGroupName);
    std::string_view name = fields[fields.size() > kGroupName ? kGroupName : kGroupTag].text();
    if (name.starts_with(kGroupTagPrefix)) name.remove_prefix(kGroupTagPrefix.size());
    names.emplace_back(name);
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

Shape peers_of(const Mesh& mesh, int rank, std::span<const size_t> axes) {
  const Shape strides = row_major_strides(mesh.sizes);
  const Shape coordinate = mesh.coordinate_of(rank);
  Shape peers{rank};
  for (const size_t axis : axes) {
    Shape more;
    for (const int64_t peer : peers) {
      for (int64_t i = 0; i < mesh.sizes[axis]; ++i) {
        more.push_back(peer + (i - coordinate[axis]) * strides[axis]);
      }
    }
    peers = std::move(more);
  }
  return peers;
}

GroupNamer::GroupNamer(Mesh mesh, std::vector<std::string> names, bool has_layout)
    : old_(std::move(mesh)), old_names_(std::move(names)), has_layout_(has_layout) {
  constexpr int64_t kMostEarlierGroups = 1024;
  if (old_names_.size() != old_.sizes.size()) old_names_.clear();
  for (size_t axis = 0; axis < old_names_.size(); ++axis) {
    const std::string& name = old_names_[axis];
    if (name == kDefaultGroup) continue;
    if (uses_default_group(old_, axis)) never_uses_default_group_ = true;
    if (scheme_ != Scheme::unseen) continue;
    scheme_ = Scheme::unknown;
    const std::optional<int64_t> number = parse_integer(name);
    if (number && *number > 0 && *number <= limits::kChunks) {
      scheme_ = Scheme::numbered;
      first_count_ = *number;
    }
    for (int64_t count = 1; scheme_ == Scheme::unknown && count <= kMostEarlierGroups; ++count) {
      if (hashed_group_name(old_, 0, axis, count) != name) continue;
      scheme_ = Scheme::hashed;
      first_count_ = count;
    }
  }
}

bool GroupNamer::uses_default_group(const Mesh& mesh, size_t axis) const {
  return !never_uses_default_group_ && mesh.sizes[axis] == mesh.world_size() &&
         (has_layout_ || mesh.sizes.size() == 1);
}

int64_t GroupNamer::position_among_groups(const Mesh& mesh, int rank, size_t axis) const {
  Shape sizes = mesh.sizes;
  Shape position = mesh.coordinate_of(rank);
  // Newer versions take the other axes in order. Older ones swap this axis with the last.
  if (!has_layout_) {
    std::swap(sizes[axis], sizes.back());
    std::swap(position[axis], position.back());
    axis = sizes.size() - 1;
  }
  sizes[axis] = 1;
  position[axis] = 0;
  return offset_in(whole_box(sizes), row_major_strides(sizes), position);
}

std::string GroupNamer::name_of(const Mesh& mesh, int rank, size_t axis) const {
  if (uses_default_group(mesh, axis)) return std::string(kDefaultGroup);
  // A name that no group has makes a load fail, where that of another group would corrupt it.
  if (scheme_ == Scheme::unknown) return fmt::format("unknown-{}", axis);
  int64_t count = first_count_;
  for (size_t earlier = 0; earlier < axis; ++earlier) {
    if (uses_default_group(mesh, earlier)) continue;
    count += scheme_ == Scheme::hashed ? 1 : mesh.world_size() / mesh.sizes[earlier];
  }
  if (scheme_ == Scheme::hashed) return hashed_group_name(mesh, rank, axis, count);
  return std::to_string(count + position_among_groups(mesh, rank, axis));
}

std::string GroupNamer::why_names_may_be_wrong(const Mesh& mesh) const {
  bool needs_names = false;
  for (size_t axis = 0; axis < mesh.sizes.size(); ++axis) {
    if (!uses_default_group(mesh, axis)) needs_names = true;
  }
  if (!needs_names || old_names_.empty()) return "";
  if (scheme_ == Scheme::unknown) {
    return "the source names them in a way that is not understood, so they get names that no job "
           "has";
  }
  if (mesh.sizes == old_.sizes) return "";
  if (scheme_ == Scheme::unseen) {
    return "the source uses only the default group, so they are numbered from 1, which is right "
           "only if the program makes no group before this mesh and gives init_process_group no "
           "device_id";
  }
  if (first_count_ == 1) return "";
  return fmt::format(
      "the program made {} before this mesh, and they are right only if it makes as many at the "
      "new size",
      count_of(first_count_ - 1, "group"));
}

}  // namespace shardkit::rank_files
