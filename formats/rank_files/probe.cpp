#include <algorithm>
#include <set>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/meshes.hpp"
#include "formats/rank_files/probe.hpp"
#include "formats/rank_files/unsharded.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "formats/torch_save/remote.hpp"
#include "formats/torch_save/sharded.hpp"

namespace shardkit::rank_files {
namespace {

int rank_count_under(pickle::Value object, std::string_view name) {
  const int64_t number = pickle::get_attribute(object, name).integer();
  if (number < 0 || number > limits::kRanks) throw_damage("its {} is {}", name, number);
  return static_cast<int>(number);
}

Saver saver_of_sharded_tensor(const torch_save::ForeignTensor& tensor) {
  const pickle::Value group =
      tensor.state.sequence(torch_save::kShardedStateSize)[torch_save::kProcessGroup];
  const int world_size = rank_count_under(group, "global_world_size");
  return {.rank = rank_count_under(group, "global_rank"),
          .world_size = world_size,
          .knows_world_size = true,
          .mesh = {.sizes = {world_size}},
          .replica_size = rank_count_under(group, "local_world_size")};
}

/// Gathers what the DTensors of one file say.
class MeshEvidence {
 public:
  void add(pickle::Value spec) {
    const pickle::Value mesh = pickle::get_attribute(spec, "mesh");
    const Mesh axes = axes_of(mesh);
    const std::vector<pickle::Value>& placements =
        pickle::get_attribute(spec, "placements").sequence(axes.sizes.size());
    for (size_t axis = 0; axis < axes.sizes.size(); ++axis) {
      if (placements[axis].is_named("Replicate")) continue;
      sharded_axes_.insert(label_of(axes, axis));
    }
    const Mesh whole = axes_of(root_of(mesh));
    const auto extent = [](const Mesh& one) {
      return std::pair(one.world_size(), one.sizes.size());
    };
    if (!largest_ || extent(whole) > extent(axes_)) {
      largest_ = root_of(mesh);
      axes_ = whole;
    }
  }

  [[nodiscard]] std::optional<Saver> saver() const {
    if (!largest_) return std::nullopt;
    const Shape ranks = ranks_in(*largest_);
    const Shape coordinate =
        pickle::to_shape(pickle::get_attribute(*largest_, "_coordinate_on_dim"));
    if (std::ssize(ranks) != axes_.world_size() || coordinate.size() != axes_.sizes.size() ||
        !within_bounds(Box{coordinate, Shape(coordinate.size(), 1)}, axes_.sizes)) {
      return std::nullopt;
    }
    const int64_t position =
        offset_in(whole_box(axes_.sizes), row_major_strides(axes_.sizes), coordinate);
    Saver saver{.rank = static_cast<int>(ranks[position]),
                .world_size = static_cast<int>(std::ranges::max(ranks) + 1),
                .mesh = axes_};
    saver.knows_world_size = saver.world_size == axes_.world_size();
    saver.replica_size = sharded_axes_.empty() ? 1 : saver.world_size;
    bool has_stages = false;
    for (size_t axis = 0; axis < axes_.names.size(); ++axis) {
      if (axes_.names[axis] != "pp" && !axes_.names[axis].starts_with("pipe")) continue;
      has_stages = true;
      saver.stage = coordinate[axis];
    }
    if (!has_stages && saver.knows_world_size && only_inner_axes_shard()) {
      saver.replica_size = static_cast<int>(saver.world_size / axes_.sizes[0]);
    }
    return saver;
  }

 private:
  static std::string label_of(const Mesh& mesh, size_t axis) {
    return mesh.names.empty() ? std::to_string(axis) : mesh.names[axis];
  }

  /// A sharded axis that the largest mesh lacks may have been flattened from that mesh's outermost
  /// axis, so it does not count as an inner one.
  [[nodiscard]] bool only_inner_axes_shard() const {
    size_t inner = 0;
    for (size_t axis = 1; axis < axes_.sizes.size(); ++axis) {
      inner += sharded_axes_.count(label_of(axes_, axis));
    }
    return inner > 0 && inner == sharded_axes_.size();
  }

  std::optional<pickle::Value> largest_;
  Mesh axes_;
  std::set<std::string> sharded_axes_;
};

std::string digest_of_values(torch_save::Archive& archive) {
  bool has_crcs = true;
  const std::string digest = pickle::fingerprint(archive.root(), [&](pickle::Value id) {
    const Checksummed data = archive.storage(torch_save::parse_storage(id));
    if (data.crc == 0 && data.bytes.length > 0) has_crcs = false;
    return fmt::format("{} {}", data.bytes.length, data.crc);
  });
  return has_crcs ? digest : "";
}

bool starts_like_shards(const std::string& head) {
  constexpr size_t kZipMethodOffset = 8;
  const bool is_zip = head.starts_with(zip::kMagic) && head.size() > kZipMethodOffset;
  if (!is_zip && (head.size() < zip::kMagic.size() || !torch_save::is_pre_zip(head))) return false;
  if (head.find("DTensor") != std::string::npos ||
      head.find("ShardedTensor") != std::string::npos) {
    return true;
  }
  // The pickle is a zip's first member. If the next one has begun, all of it has been seen.
  return is_zip && (head[kZipMethodOffset] != 0 || head.find(zip::kMagic, 1) == std::string::npos);
}

}  // namespace

std::optional<Saver> find_saver(std::span<const torch_save::Leaf> leaves) {
  MeshEvidence evidence;
  std::optional<Saver> saver;
  try {
    for (const torch_save::Leaf& leaf : leaves) {
      const std::optional<torch_save::ForeignTensor> tensor =
          torch_save::as_foreign_tensor(leaf.value);
      if (!tensor) continue;
      if (const std::optional<pickle::Value> spec = torch_save::dtensor_spec(*tensor)) {
        evidence.add(*spec);
      } else if (!saver && is_sharded_tensor(*tensor)) {
        saver = saver_of_sharded_tensor(*tensor);
      }
    }
    if (!saver) saver = evidence.saver();
  } catch (const Fault&) {
    // The reader reports a broken tensor under its key.
    return std::nullopt;
  }
  const bool is_sane = saver && saver->rank < saver->world_size && saver->replica_size >= 1 &&
                       saver->world_size % saver->replica_size == 0;
  return is_sane ? saver : std::nullopt;
}

bool Prober::may_hold_shards(const std::string& name) {
  constexpr int64_t kHeadBytes = 16 * kKiB;
  const auto [known, is_new] = may_hold_shards_.try_emplace(name);
  if (is_new) {
    known->second = starts_like_shards(
        folder_.store().read_head(folder_.path_of(name), kHeadBytes).value_or(""));
  }
  return known->second;
}

const Probe* Prober::probe(const std::string& name) {
  const auto [known, is_new] = probes_.try_emplace(name);
  std::optional<Probe>& found = known->second;
  if (is_new) found = decode(name);
  return found ? &*found : nullptr;
}

std::optional<Probe> Prober::decode(const std::string& name) {
  try {
    const std::shared_ptr<const Readable> content = folder_.open(name);
    if (!content) return std::nullopt;
    torch_save::fetch_indexes_ahead(folder_, name);
    torch_save::Archive archive(content);
    const std::vector<torch_save::Leaf> leaves =
        torch_save::flatten(archive.root(), {}, archive.budget());
    Probe probe{.saver = find_saver(leaves),
                .has_flat_state = !find_flat_state(leaves, /*is_an_optimizer=*/false).empty()};
    Probe::Keys keys;
    for (const torch_save::Leaf& leaf : leaves) {
      if (leaf.siblings == nullptr) continue;
      keys[join_path(leaf.path)] = torch_save::as_foreign_tensor(leaf.value).has_value();
    }
    probe.keys = &*distinct_keys_.insert(std::move(keys)).first;
    if (!probe.saver) probe.digest = digest_of_values(archive);
    return probe;
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace shardkit::rank_files
