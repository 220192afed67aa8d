#include "formats/rank_files/flat_state.hpp"

#include <algorithm>

#include "lib/base/text.hpp"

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
    pieces_[position].push_back({tensor.shape[0], chunk});
  }
}

void FlatStateJoiner::finish(int replica_size) {
  for (const auto& [position, pieces] : pieces_) join(position, pieces, replica_size);
}

void FlatStateJoiner::join(size_t position, std::span<const Piece> pieces, int replica_size) {
  const Entry& declared = builder_.so_far().entries()[position];
  std::map<int, std::vector<Piece>> copies_by_shard;
  for (const Piece& piece : pieces) {
    copies_by_shard[piece.chunk.rank % replica_size].push_back(piece);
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
    const Piece& first = copies[0];
    if (first.length > 0) joined.add_chunk(Box{{begin}, {first.length}}, first.chunk);
    begin += first.length;
    for (const Piece& copy : std::span(copies).subspan(1)) {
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

}  // namespace shardkit::rank_files
