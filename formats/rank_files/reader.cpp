#include "formats/rank_files/reader.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "formats/rank_files/bare_shards.hpp"
#include "formats/rank_files/discovery.hpp"
#include "formats/rank_files/flat_state.hpp"
#include "formats/rank_files/names.hpp"
#include "formats/rank_files/own_values.hpp"
#include "formats/rank_files/saver.hpp"
#include "formats/torch_save/absent_data.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/text.hpp"
#include "lib/format/format.hpp"

namespace shardkit::rank_files {
namespace {

using torch_save::DTensorParts;
using torch_save::Importer;
using torch_save::Leaf;
using torch_save::LocalShard;

/// The one dim that a tensor is split on, if one rank's shards show that there is just one.
std::optional<size_t> split_dim_of(const torch_save::ForeignTensor& tensor,
                                   std::span<const LocalShard> shards) {
  if (const std::optional<DTensorParts> parts = as_dtensor(tensor)) {
    return only_sharded_dim(parts->placements);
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
  RankFileReader(StateDictBuilder& builder, FileSet& set)
      : builder_(builder), set_(set), flat_state_(builder), replica_size_(set.world_size()) {}

  void read_family(const Family& family) {
    for (int rank = 0; rank < std::ssize(family.names); ++rank) {
      // With the prefix, a lost optimizer file does not stand in the way of the weights.
      const IndexFile file{.name = family.names[rank],
                           .key_prefix = family.has_prefix ? family.stem + "." : ""};
      if (file.name.empty()) {
        // An index lists every file that was saved.
        if (set_.naming == FileSet::Naming::own) report_unnamed_file(family, rank);
      } else if (family.content == Family::Content::state_dict) {
        torch_save::import_file(builder_, file, rank,
                                [&](Importer& importer) { add_entries(importer, family, rank); });
      } else if (is_torch_file(file.name)) {
        torch_save::import_file(builder_, file, rank, [](Importer& /*importer*/) {});
      } else {
        read_index_file(builder_, file, [](const std::shared_ptr<const Readable>& /*content*/) {});
      }
    }
  }

  void finish() {
    flat_state_.finish(replica_size_);
    set_.devices.settle(set_.saving_ranks);
  }

 private:
  /// Where a key was first seen.
  struct Owner {
    const Family* family = nullptr;
    int64_t stage = 0;
  };

  [[nodiscard]] bool is_torch_file(const std::string& name) const {
    if (parse_name(name)) return true;
    const std::shared_ptr<const Readable> content = builder_.origin().folder.open(name);
    if (!content) return false;
    const std::string head = read_head(*content, Format::kHeadSize);
    const bool is_named_so = name.ends_with(".pt") || name.ends_with(".pth");
    return (head.starts_with(zip::kMagic) && head.find("data.pkl") != std::string::npos) ||
           (is_named_so && (head.starts_with('P') || !describe_impostor(head).empty()));
  }

  void report_unnamed_file(const Family& family, int rank) {
    const auto known =
        std::ranges::find_if(family.names, [](const std::string& name) { return !name.empty(); });
    builder_.report(make_finding(Code::missing_file,
                                 {.message = fmt::format("rank {} of {} has no file like {}", rank,
                                                         set_.world_size(), quote(*known))}));
    builder_.mark_incomplete();
  }

  void require_own_file(const Saver& saver, int rank) const {
    const bool is_of_another_job = set_.knows_world_size && saver.world_size != set_.world_size();
    if (set_.naming == FileSet::Naming::verl || (saver.rank == rank && !is_of_another_job)) return;
    throw_damage(Code::record_mismatch,
                 "it should be from rank {} of {}, but rank {} of {} saved it", rank,
                 set_.world_size(), saver.rank, saver.world_size);
  }

  /// Values under one key are joined, or taken for copies, so they must be the same value.
  void require_one_owner(const std::string& key, const Owner& owner, bool is_sharded) {
    const Owner& first = owners_.try_emplace(key, owner).first->second;
    if (first.family != owner.family) {
      throw_cannot_run("the files {} have the key {} too", quote(first.family->stem), quote(key));
    }
    if (is_sharded && first.stage != owner.stage) {
      throw_cannot_run("{} is on two pipeline stages, whose files cannot be joined", quote(key));
    }
  }

  void add_entries(Importer& importer, const Family& family, int rank) {
    std::vector<Leaf> leaves = importer.leaves(family.prefix());
    family.set_shared_keys_apart(leaves);
    const std::optional<Saver> saver = find_saver(leaves);
    if (saver) {
      require_own_file(*saver, rank);
      // Tensors that are all replicated say nothing of how the optimizer is sharded.
      const bool shows_sharding = saver->replica_size > 1 || saver->mesh.sizes.size() > 1;
      if (shows_sharding && saver->world_size == set_.world_size()) {
        replica_size_ = saver->replica_size;
      }
    }
    std::set<std::string> flat_keys;
    if (set_.naming != FileSet::Naming::torch_checkpointing) {
      const bool is_an_optimizer = set_.naming == FileSet::Naming::verl && family.stem == "optim";
      flat_keys = find_flat_state(leaves, is_an_optimizer);
    }

    importer.for_each_leaf(leaves, [&](const Leaf& leaf) {
      const std::string key = join_path(leaf.path);
      const std::optional<torch_save::ForeignTensor> foreign =
          torch_save::as_foreign_tensor(leaf.value);
      const auto shards = foreign ? local_shards(*foreign) : std::nullopt;
      require_one_owner(key, {&family, saver ? saver->stage : 0}, shards.has_value());
      if (shards) {
        add_sharded(importer, leaf, *foreign, *shards);
        for (const LocalShard& shard : *shards) {
          set_.devices.note(rank, shard.tensor.storage.location);
        }
        return;
      }
      if (const auto tensor = torch_save::as_plain_tensor(leaf.value)) {
        set_.devices.note(rank, tensor->storage.location);
      }
      if (flat_keys.contains(key)) {
        flat_state_.add(importer, leaf);
      } else {
        add_unsharded(importer, leaf, rank);
      }
    });
  }

  void add_unsharded(Importer& importer, const Leaf& leaf, int rank) {
    const bool hides_shards = !torch_save::as_plain_tensor(leaf.value) &&
                              torch_save::holds_sharded_tensor(importer.archive(), leaf.value);
    if (hides_shards && rank == 0) {
      builder_.report(make_finding(
          Code::unread,
          {.key = join_path(leaf.path),
           .file = importer.file().name,
           .message = "it is an object with sharded tensors inside, which are not joined"}));
    }
    // verl keeps what is each rank's own in files of extra state.
    if (hides_shards || set_.naming == FileSet::Naming::verl) {
      importer.add_whole(leaf.path, leaf.value);
    } else {
      importer.add_whole(own_values_.path_for(importer.archive(), leaf, rank), leaf.value);
    }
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

  StateDictBuilder& builder_;
  FileSet& set_;
  FlatStateJoiner flat_state_;
  OwnValueFinder own_values_;
  int replica_size_;
  std::map<std::string, Owner> owners_;
};

void read_bare_item(StateDictBuilder& builder, ItemIndex& index, const Family& family) {
  try {
    read_bare_shards(builder, index, family);
  } catch (const Fault& fault) {
    builder.report(make_finding(fault.code_or(Code::bad_metadata),
                                {.file = kItemIndexFile, .message = fault.what()}),
                   KeyScope());
    builder.mark_incomplete();
  }
}

void report_ranks_out_of_step(StateDictBuilder& builder, const FileSet& set) {
  for (const std::string& name : set.strays) {
    builder.origin().index_files.push_back(name);
    builder.report(make_finding(
        Code::unread, {.file = name,
                       .message = fmt::format("the job had {}, so it may be left from another save",
                                              count_of(set.world_size(), "rank"))}));
  }
  for (const auto& [skeleton, count] : set.doubtful_families) {
    builder.report(make_finding(
        Code::rank_hole,
        {.message = fmt::format("if the numbers in {} are ranks, only {} of {} have such a file",
                                quote(skeleton), count, set.saving_ranks)}));
  }
  if (set.families.empty() || set.saving_ranks == set.world_size()) return;
  builder.report(make_finding(
      Code::rank_hole, {.message = fmt::format(
                            "only the first {} of {} ranks have files; they are one whole replica",
                            set.saving_ranks, set.world_size())}));
}

void describe_origin(Origin& origin, const FileSet& set) {
  origin.likely_writer = "torch.save on each rank";
  if (set.naming == FileSet::Naming::torch_checkpointing) {
    origin.likely_writer = "torch_checkpointing";
  } else if (set.naming == FileSet::Naming::verl && origin.folder.has_file(kConfigFile)) {
    origin.likely_writer = "verl";
  }
  if (!set.families.empty()) origin.world_size = set.world_size();

  auto own =
      std::make_shared<std::set<std::string>>(origin.index_files.begin(), origin.index_files.end());
  for (const Family& family : set.families) {
    if (family.content != Family::Content::own_state) continue;
    for (const std::string& name : family.names) own->erase(name);
  }
  origin.kind_of_file = [own](const std::string& name) {
    return own->contains(name) ? FileKind::own : FileKind::side;
  };
}

}  // namespace

void read_folder(StateDictBuilder& builder) {
  Discovery found = discover_files(builder);
  const auto set = std::make_shared<FileSet>(std::move(found.set));
  RankFileReader reader(builder, *set);
  for (const Family& family : set->families) {
    if (family.content == Family::Content::bare_shards) {
      read_bare_item(builder, *found.index, family);
    } else {
      reader.read_family(family);
    }
  }
  reader.finish();
  report_ranks_out_of_step(builder, *set);
  describe_origin(builder.origin(), *set);
  builder.origin().extras = set;
}

}  // namespace shardkit::rank_files
