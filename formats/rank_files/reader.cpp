#include "formats/rank_files/reader.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "formats/rank_files/names.hpp"
#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/text/format.hpp"

namespace shardkit::rank_files {
namespace {

using torch_save::DTensorParts;
using torch_save::Importer;
using torch_save::Leaf;
using torch_save::LocalShard;

/// FSDP2's optimizer has DTensors, and DDP's has each parameter's shape; FSDP1's has neither.
bool holds_only_flat_tensors(std::span<const Leaf> leaves) {
  return std::all_of(leaves.begin(), leaves.end(), [](const Leaf& leaf) {
    const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
    return tensor ? tensor->shape.size() <= 1 && !tensor->unwrapped
                  : !torch_save::as_foreign_tensor(leaf.value);
  });
}

/// The one dim that a tensor is split on, if one rank's shards show that there is just one.
std::optional<size_t> split_dim_of(const torch_save::ForeignTensor& tensor,
                                   std::span<const LocalShard> shards) {
  if (const std::optional<DTensorParts> parts = as_dtensor(tensor)) {
    std::set<size_t> dims;
    for (const Placement& placement : parts->placements) {
      if (placement.dim) dims.insert(*placement.dim);
    }
    return dims.size() == 1 ? std::optional(*dims.begin()) : std::nullopt;
  }
  const auto holds_whole_rows = [&](const LocalShard& shard) {
    return same_dims(Dims(shard.box.sizes).subspan(1), Dims(tensor.shape).subspan(1));
  };
  const bool by_rows =
      !tensor.shape.empty() && std::all_of(shards.begin(), shards.end(), holds_whole_rows);
  return by_rows ? std::optional<size_t>(0) : std::nullopt;
}

class RankFileReader {
 public:
  explicit RankFileReader(CheckpointBuilder& builder) : builder_(builder) {}

  void read_file(const FileName& name) {
    // With the prefix, a lost optimizer file does not stand in the way of the weights.
    const IndexFile file{.name = name.spelled(), .key_prefix = std::string(name.kind)};
    torch_save::import_file(builder_, file, name.rank, [&](Importer& importer) {
      // The files of extra state hold no entries.
      if (name.kind != kExtraKind) add_entries(importer, name.kind);
    });
  }

  /// Nothing marks FSDP1's flat optimizer state as sharded; its pieces are joined in rank order.
  void join_flat_state() {
    for (const auto& [position, pieces] : flat_pieces_) {
      const Entry& declared = builder_.so_far().entries()[position];
      int64_t length = 0;
      for (const FlatStatePiece& piece : pieces) {
        if (piece.length > limits::kTensorBytes - length) {
          throw_cannot_run("{} is past the limit of a tensor's size", quote(declared.key));
        }
        length += piece.length;
      }
      Entry joined = declared.emptied({length}, declared.traits());
      int64_t begin = 0;
      for (const FlatStatePiece& piece : pieces) {
        if (piece.length > 0) joined.add_chunk(Box{{begin}, {piece.length}}, piece.chunk);
        begin += piece.length;
      }
      builder_.replace_entry(std::move(joined));
    }
  }

 private:
  struct FlatStatePiece {
    int64_t length = 0;
    Chunk chunk;
  };

  void add_entries(Importer& importer, std::string_view kind) {
    const std::vector<Leaf> leaves = importer.leaves({std::string(kind)});
    const bool has_flat_state = kind == "optim" && holds_only_flat_tensors(leaves);
    importer.for_each_leaf(leaves, [&](const Leaf& leaf) {
      const std::optional<torch_save::ForeignTensor> foreign =
          torch_save::as_foreign_tensor(leaf.value);
      if (const auto shards = foreign ? local_shards(*foreign) : std::nullopt) {
        add_sharded(importer, leaf, *foreign, *shards);
      } else if (const auto piece = has_flat_state ? as_flat_state(leaf) : std::nullopt) {
        add_flat_state(importer, leaf, *piece);
      } else {
        importer.add_whole(leaf.path, leaf.value);
      }
    });
  }

  void add_sharded(Importer& importer, const Leaf& leaf, const torch_save::ForeignTensor& tensor,
                   std::span<const LocalShard> shards) {
    constexpr size_t kShardCost = 256;
    const Entry entry(
        {.key = join_path(leaf.path), .dtype = tensor.dtype, .shape = tensor.shape}, leaf.path,
        {.split_dim = split_dim_of(tensor, shards), .requires_grad = tensor.requires_grad});
    const size_t position = builder_.declare(entry, importer.file().name);
    importer.archive().budget().spend(kShardCost * shards.size());
    for (const LocalShard& shard : shards) {
      builder_.add_chunk(position, shard.box, importer.tensor_chunk(shard.tensor));
    }
  }

  /// The leaf's tensor, if it has one dim and lies under "optim.state".
  static std::optional<torch_save::PlainTensor> as_flat_state(const Leaf& leaf) {
    std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
    const bool is_state = leaf.path.size() >= 2 && leaf.path[1] == PathStep("state");
    if (!is_state || !tensor || tensor->shape.size() != 1 || tensor->quantization) {
      return std::nullopt;
    }
    return tensor;
  }

  void add_flat_state(Importer& importer, const Leaf& leaf, const torch_save::PlainTensor& tensor) {
    // The length is known only once every rank has been read.
    const Entry entry({.key = join_path(leaf.path), .dtype = tensor.dtype, .shape = {0}}, leaf.path,
                      {.split_dim = 0, .joined_from_ranks = true});
    const size_t position = builder_.declare(entry, importer.file().name);
    const Chunk chunk = importer.tensor_chunk(tensor);
    if (!builder_.so_far().entries()[position].unusable()) {
      flat_pieces_[position].push_back({tensor.shape[0], chunk});
    }
  }

  CheckpointBuilder& builder_;
  std::map<size_t, std::vector<FlatStatePiece>> flat_pieces_;  ///< By the entry's position.
};

}  // namespace

void read_folder(CheckpointBuilder& builder) {
  Origin& origin = builder.origin();
  origin.likely_writer = origin.folder.has_file(kConfigFile) ? "verl" : "torch.save on each rank";
  origin.kind_of_file = [](const std::string& name) {
    const std::optional<FileName> parsed = parse_name(name);
    return parsed && parsed->kind != kExtraKind ? FileKind::own : FileKind::side;
  };

  std::set<std::string_view> kinds;
  for (const FileInfo& file : origin.folder.listing()) {
    const std::optional<FileName> name = parse_name(file.name);
    if (!name) continue;
    if (origin.world_size && origin.world_size != name->world_size) {
      throw_cannot_run("{} holds rank files of world sizes {} and {}; move one set away",
                       printable(origin.path), *origin.world_size, name->world_size);
    }
    origin.world_size = name->world_size;
    kinds.insert(name->kind);
  }

  RankFileReader reader(builder);
  for (const std::string_view kind : {kEntryKinds[0], kEntryKinds[1], kExtraKind}) {
    if (!kinds.contains(kind)) continue;
    for (int rank = 0; rank < *origin.world_size; ++rank) {
      reader.read_file({kind, *origin.world_size, rank});
    }
  }
  reader.join_flat_state();
}

}  // namespace shardkit::rank_files
