#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/name_pattern.hpp"
#include "formats/rank_files/unsharded.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

/// The path up to its first step called `name`, if it has one.
std::optional<NestingPath> path_before(const NestingPath& path, const char* name) {
  const auto step = std::ranges::find(path, PathStep(name));
  if (step == path.end()) return std::nullopt;
  return NestingPath(path.begin(), step);
}

bool lies_under(const NestingPath& path, const NestingPath& parent) {
  return path.size() > parent.size() && std::equal(parent.begin(), parent.end(), path.begin());
}

/// Whether the value tells how far training has come. Ranks that disagree on it are probably from
/// different saves.
bool tells_progress(const NestingPath& path) {
  if (std::ranges::count(path, PathStep("param_groups")) > 0) return true;
  return ends_with_any(lower_case(path.back().text()),
                       {"step", "steps", "epoch", "iter", "iteration"});
}

/// A random state is a short vector of integers. Any other tensor may be a weight, or a shard of
/// one, which must not be handed to other ranks.
bool is_like_random_state(const torch_save::PlainTensor& tensor) {
  constexpr int64_t kMostElements = 8192;
  return !is_floating(tensor.dtype) && !tensor.quantization && tensor.shape.size() <= 1 &&
         volume(tensor.shape) <= kMostElements;
}

bool may_be_per_rank_value(const torch_save::Leaf& leaf) {
  if (leaf.siblings == nullptr || tells_progress(leaf.path)) return false;
  if (torch_save::as_foreign_tensor(leaf.value)) return false;
  const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
  return !tensor || is_like_random_state(*tensor);
}

}  // namespace

std::set<std::string> find_flat_state(std::span<const torch_save::Leaf> leaves,
                                      bool is_an_optimizer) {
  std::set<NestingPath> optimizers;
  for (const torch_save::Leaf& leaf : leaves) {
    if (is_an_optimizer) {
      optimizers.insert({leaf.path[0]});
    } else if (std::optional<NestingPath> path = path_before(leaf.path, "param_groups")) {
      optimizers.insert(std::move(*path));
    }
  }
  std::set<std::string> keys;
  for (const NestingPath& optimizer : optimizers) {
    for (const torch_save::Leaf& leaf : leaves) {
      if (!lies_under(leaf.path, optimizer) || leaf.path[optimizer.size()] != PathStep("state")) {
        continue;
      }
      // FSDP2's optimizer has DTensors, and DDP's has each parameter's shape; FSDP1's has neither.
      const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
      if (!tensor) {
        if (torch_save::as_foreign_tensor(leaf.value)) return {};
      } else if (tensor->shape.size() > 1 || tensor->unwrapped) {
        return {};
      } else if (tensor->shape.size() == 1 && !tensor->quantization) {
        keys.insert(join_path(leaf.path));
      }
    }
  }
  return keys;
}

void FlatStateJoiner::add(torch_save::Importer& importer, const torch_save::Leaf& leaf) {
  const torch_save::PlainTensor tensor = torch_save::as_plain_tensor(leaf.value).value();
  // The length is known only once every rank has been read.
  const Entry entry({.key = join_path(leaf.path), .dtype = tensor.dtype, .shape = {0}}, leaf.path,
                    {.split_dim = 0, .joined_from_ranks = true});
  const size_t position = builder_.declare(entry, importer.file().name);
  const Chunk chunk = importer.tensor_chunk(tensor);
  if (!builder_.so_far().entries()[position].unusable()) {
    shards_[position].push_back({tensor.shape[0], chunk});
  }
}

void FlatStateJoiner::finish(int replica_size) {
  for (const auto& [position, shards] : shards_) join(position, shards, replica_size);
}

void FlatStateJoiner::join(size_t position, std::span<const FlatShard> shards, int replica_size) {
  const Entry& declared = builder_.so_far().entries()[position];
  std::map<int, std::vector<FlatShard>> copies_by_shard;
  for (const FlatShard& shard : shards) {
    copies_by_shard[shard.chunk.rank % replica_size].push_back(shard);
  }
  int64_t length = 0;
  for (const auto& [shard, copies] : copies_by_shard) {
    if (copies[0].length > limits::kTensorBytes - length) {
      throw_cannot_run("{} is past the limit of a tensor's size", quote(declared.key));
    }
    length += copies[0].length;
  }

  Entry joined = declared.emptied({length}, declared.traits());
  int64_t begin = 0;
  for (const auto& [shard, copies] : copies_by_shard) {
    const FlatShard& first = copies[0];
    if (first.length > 0) joined.add_chunk(Box{{begin}, {first.length}}, first.chunk);
    begin += first.length;
    for (const FlatShard& copy : std::span(copies).subspan(1)) {
      if (copy.length != first.length) {
        joined.mark_unusable();
        builder_.report(make_finding(
            Code::record_mismatch,
            {.key = joined.key,
             .file = builder_.so_far().file_of(copy.chunk).name,
             .message =
                 fmt::format("it has {} here, and {} on rank {}, which holds the same shard",
                             count_of(copy.length, "element"), first.length, first.chunk.rank)}));
      } else if (first.length > 0) {
        joined.add_replica(static_cast<uint32_t>(joined.chunks().size() - 1), copy.chunk);
      }
    }
  }
  builder_.replace_entry(std::move(joined));
}

NestingPath PerRankValueFinder::path_for(torch_save::Archive& archive, const torch_save::Leaf& leaf,
                                         int rank) {
  if (!may_be_per_rank_value(leaf)) return leaf.path;
  // Storages without CRCs look alike here. They count as copies, whose bytes are compared later.
  const std::string digest = pickle::fingerprint(leaf.value, [&](pickle::Value id) {
    const Checksummed data = archive.storage(torch_save::parse_storage(id));
    return fmt::format("{} {}", data.bytes.length, data.crc);
  });
  const std::string& first = first_digests_.try_emplace(join_path(leaf.path), digest).first->second;
  return digest == first ? leaf.path : path_of_per_rank_value(leaf.path, rank);
}

}  // namespace shardkit::rank_files
