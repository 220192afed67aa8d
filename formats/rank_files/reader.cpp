#include "formats/rank_files/reader.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "formats/rank_files/names.hpp"
#include "formats/rank_files/sharded.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/model/findings.hpp"
#include "lib/support/crc.hpp"
#include "lib/text/format.hpp"

namespace shardkit::rank_files {
namespace {

using torch_save::Importer;
using torch_save::Leaf;

/// FSDP2's optimizer has DTensors, and DDP's has each parameter's shape; FSDP1's has neither.
bool holds_only_flat_tensors(torch_save::Archive& archive) {
  const std::vector<Leaf> leaves = torch_save::flatten(archive.root(), {}, archive.budget());
  return std::all_of(leaves.begin(), leaves.end(), [](const Leaf& leaf) {
    const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
    return tensor ? tensor->shape.size() <= 1 && !tensor->unwrapped
                  : !torch_save::as_foreign_tensor(leaf.value);
  });
}

class RankFileReader {
 public:
  explicit RankFileReader(Checkpoint& checkpoint) : checkpoint_(checkpoint), entries_(checkpoint) {}

  void read_file(const FileName& name) {
    torch_save::import_file(checkpoint_, name.spelled(), name.rank, [&](Importer& importer) {
      if (name.kind == kExtraKind) return verify(importer);
      const bool flat_state = name.kind == "optim" && holds_only_flat_tensors(importer.archive());
      importer.for_each_leaf({std::string(name.kind)}, [&](const Leaf& leaf) {
        if (!add_sharded(importer, leaf) && !(flat_state && add_flat(importer, leaf))) {
          importer.add_whole(entries_, leaf.path, leaf.value);
        }
      });
    });
  }

  /// Nothing marks FSDP1's flat optimizer state as sharded; its pieces are joined in rank order.
  void join_flat_state() {
    for (const auto& [position, pieces] : flat_pieces_) {
      Entry& entry = checkpoint_.entries[position];
      for (const auto& [length, chunk] : pieces) {
        if (length > 0) entry.add_chunk(Box{{entry.shape[0]}, {length}}, chunk);
        entry.shape[0] += length;
        if (entry.shape[0] > limits::kTensorBytes) {
          throw_cannot_run("{} is past the limit of a tensor's size", quote(entry.key));
        }
      }
    }
  }

 private:
  /// These files hold no entries, so no later pass would check them. They are a few KiB each.
  void verify(Importer& importer) {
    const std::shared_ptr<const Readable> content = checkpoint_.folder.open(importer.file_name());
    for (const Checksummed& member : importer.archive().members()) {
      if (member.crc != 0 && member.bytes.length <= kMiB &&
          crc_of(content->read(member.bytes)) != member.crc) {
        throw_damage(Code::checksum, "bytes {} to {} fail their CRC", member.bytes.offset,
                     member.bytes.offset + member.bytes.length);
      }
    }
  }

  bool add_sharded(Importer& importer, const Leaf& leaf) {
    const std::optional<torch_save::ForeignTensor> tensor =
        torch_save::as_foreign_tensor(leaf.value);
    const std::optional<std::vector<LocalShard>> shards =
        tensor ? local_shards(*tensor) : std::nullopt;
    if (!shards) return false;
    Entry entry =
        make_entry({.key = join_path(leaf.path), .dtype = tensor->dtype, .shape = tensor->shape});
    entry.path = leaf.path;
    entry.requires_grad = tensor->requires_grad;
    if (const std::optional<DTensorParts> parts = as_dtensor(*tensor)) {
      std::set<int64_t> dims;
      for (const Placement& placement : parts->placements) {
        if (placement.dim) dims.insert(*placement.dim);
      }
      if (dims.size() == 1) entry.split_dim = *dims.begin();
    } else if (!entry.shape.empty() &&
               std::all_of(shards->begin(), shards->end(), [&](const LocalShard& shard) {
                 return same_dims(Dims(shard.box.sizes).subspan(1), Dims(entry.shape).subspan(1));
               })) {
      entry.split_dim = 0;
    }
    const size_t position = entries_.declare(std::move(entry), importer.file_name());
    importer.archive().budget().spend(256 * shards->size());
    for (const LocalShard& shard : *shards) {
      entries_.add_chunk(position, shard.box, importer.tensor_chunk(shard.tensor));
    }
    return true;
  }

  bool add_flat(Importer& importer, const Leaf& leaf) {
    const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
    if (!tensor || tensor->shape.size() != 1 || tensor->quantization || leaf.path.size() < 2 ||
        leaf.path[1] != PathStep("state")) {
      return false;
    }
    Entry entry = make_entry({.key = join_path(leaf.path), .dtype = tensor->dtype, .shape = {0}});
    entry.path = leaf.path;
    entry.split_dim = 0;
    entry.joined_from_ranks = true;
    const size_t position = entries_.declare(std::move(entry), importer.file_name());
    const Chunk chunk = importer.tensor_chunk(*tensor);
    if (!checkpoint_.entries[position].unusable) {
      flat_pieces_[position].emplace_back(std::min(tensor->shape[0], limits::kTensorBytes + 1),
                                          chunk);
    }
    return true;
  }

  Checkpoint& checkpoint_;
  EntryAssembler entries_;
  std::map<size_t, std::vector<std::pair<int64_t, Chunk>>> flat_pieces_;
};

}  // namespace

void read(Checkpoint& checkpoint) {
  checkpoint.format = "rank-files";
  checkpoint.likely_writer =
      checkpoint.folder.has_file(kConfigFile) ? "verl" : "torch.save on each rank";
  checkpoint.is_side_file = [](const std::string& name) {
    const std::optional<FileName> parsed = parse_name(name);
    return !parsed || parsed->kind == kExtraKind;
  };
  std::set<std::string_view> kinds;
  for (const FileInfo& file : checkpoint.folder.listing()) {
    const std::optional<FileName> name = parse_name(file.name);
    if (!name) continue;
    if (checkpoint.world_size.value_or(name->world_size) != name->world_size) {
      throw_cannot_run("{} holds rank files of world sizes {} and {}; move one set away",
                       printable(checkpoint.path), *checkpoint.world_size, name->world_size);
    }
    checkpoint.world_size = name->world_size;
    kinds.insert(name->kind);
  }

  RankFileReader reader(checkpoint);
  for (const std::string_view kind : {kEntryKinds[0], kEntryKinds[1], kExtraKind}) {
    const size_t findings_before = checkpoint.findings.size();
    for (int rank = 0; kinds.contains(kind) && rank < *checkpoint.world_size; ++rank) {
      reader.read_file({kind, *checkpoint.world_size, rank});
    }
    // A lost optimizer file does not stand in the way of the weights.
    std::vector<std::string> keys;
    for (const Entry& entry : checkpoint.entries) {
      if (entry.path[0] == PathStep(std::string(kind))) keys.push_back(entry.key);
    }
    for (size_t i = findings_before;
         i < checkpoint.findings.size() && i < findings_before + kListedPerCode; ++i) {
      if (checkpoint.findings[i].keys.empty()) checkpoint.findings[i].keys = keys;
    }
  }
  reader.join_flat_state();
}

}  // namespace shardkit::rank_files
