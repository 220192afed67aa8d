#include <algorithm>
#include <set>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/meshes.hpp"
#include "formats/rank_files/probe.hpp"
#include "formats/rank_files/unsharded.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "formats/torch_save/remote.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/in_order.hpp"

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
    // Nearly all tensors of a file share one mesh.
    const bool is_new = &mesh.node() != latest_mesh_;
    if (is_new) {
      latest_axes_ = axes_of(mesh);
      is_noted_.assign(latest_axes_.sizes.size(), false);
    }
    latest_mesh_ = &mesh.node();
    const Mesh& axes = latest_axes_;
    const pickle::Values& placements =
        pickle::get_attribute(spec, "placements").sequence(axes.sizes.size());
    for (size_t axis = 0; axis < axes.sizes.size(); ++axis) {
      if (is_noted_[axis] || placements[axis].is_named("Replicate")) continue;
      is_noted_[axis] = true;
      sharded_axes_.insert(label_of(axes, axis));
    }
    if (!is_new) return;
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

  const pickle::Node* latest_mesh_ = nullptr;
  Mesh latest_axes_;
  std::vector<bool> is_noted_;  ///< Which of those axes are in `sharded_axes_`.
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

bool is_same_job(const Saver& a, const Saver& b) {
  return a.world_size == b.world_size && a.knows_world_size == b.knows_world_size &&
         a.mesh.sizes == b.mesh.sizes && a.mesh.names == b.mesh.names &&
         a.replica_size == b.replica_size;
}

/// What a file tells, before its keys are shared with those of other files.
struct ProbedFile {
  Probe probe;
  std::vector<std::pair<std::string, bool>> keys;
};

std::optional<ProbedFile> probe_file(const Folder& folder, const std::string& name) {
  try {
    const std::shared_ptr<const Readable> content = folder.open(name);
    if (!content) return std::nullopt;
    torch_save::Archive archive(content);
    const std::vector<torch_save::Leaf> leaves =
        torch_save::flatten(archive.root(), {}, archive.budget());
    ProbedFile file{
        {.saver = find_saver(leaves),
         .has_flat_state = !find_flat_state(leaves, /*is_an_optimizer=*/false).empty()}};
    for (const torch_save::Leaf& leaf : leaves) {
      if (leaf.siblings == nullptr) continue;
      file.keys.emplace_back(join_path(leaf.path),
                             torch_save::as_foreign_tensor(leaf.value).has_value());
    }
    if (!file.probe.saver) file.probe.digest = digest_of_values(archive);
    return file;
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  }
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
  probe_all({&name, 1});
  const std::optional<Probe>& found = probes_.at(name);
  return found ? &*found : nullptr;
}

void Prober::probe_all(std::span<const std::string> names) {
  std::vector<std::string> unknown;
  std::ranges::copy_if(names, std::back_inserter(unknown),
                       [&](const std::string& name) { return !probes_.contains(name); });
  if (unknown.empty()) return;
  ProbedFile latest;
  const auto decode = [&](size_t i) { return probe_file(folder_, unknown[i]); };
  const auto keep = [&](size_t i, Prepared<std::optional<ProbedFile>>& prepared) {
    std::optional<ProbedFile>& file = prepared.get();
    std::optional<Probe>& probe = probes_[unknown[i]];
    if (!file) return;
    file->probe.keys = latest.probe.keys;
    if (latest.probe.keys == nullptr || file->keys != latest.keys) {
      Probe::Keys keys;
      for (const auto& [key, is_sharded] : file->keys) keys[key] = is_sharded;
      file->probe.keys = &*distinct_keys_.insert(std::move(keys)).first;
    }
    latest = std::move(*file);
    probe = latest.probe;
  };
  prepare_and_use_in_order(
      unknown.size(), torch_save::prepare_to_open(folder_, unknown[0], unknown.size(), threads_),
      decode, keep);
}

void Prober::guess_ranks(std::span<const std::string> names) {
  if (!may_guess_) return;
  const Probe* first = probe(names.front());
  const Probe* last = probe(names.back());
  if (first == nullptr || last == nullptr || !first->saver || !last->saver) return;
  const int count = static_cast<int>(names.size());
  if (first->keys != last->keys || !is_same_job(*first->saver, *last->saver) ||
      first->saver->world_size != count || first->saver->rank != 0 ||
      last->saver->rank != count - 1) {
    return;
  }
  Probe guess = *first;
  for (int rank = 1; rank < count - 1; ++rank) {
    guess.saver.value().rank = rank;
    if (probes_.emplace(names[rank], guess).second) is_confirmed_[names[rank]] = false;
  }
}

void Prober::confirm(const std::string& name, const Saver& saver) {
  const auto guess = is_confirmed_.find(name);
  if (guess == is_confirmed_.end()) return;
  const Saver& guessed = probes_.at(name).value().saver.value();
  if (guessed.rank == saver.rank && is_same_job(guessed, saver)) guess->second = true;
}

bool Prober::has_open_guesses() const {
  return std::ranges::any_of(is_confirmed_, [](const auto& guess) { return !guess.second; });
}

void Prober::stop_guessing() {
  may_guess_ = false;
  for (const auto& [name, is_confirmed] : std::exchange(is_confirmed_, {})) probes_.erase(name);
}

}  // namespace shardkit::rank_files
