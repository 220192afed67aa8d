#include "formats/rank_files/writer.hpp"

#include <algorithm>
#include <set>

#include "formats/rank_files/names.hpp"
#include "formats/rank_files/retarget.hpp"
#include "formats/torch_save/flatten.hpp"
#include "formats/torch_save/nest.hpp"
#include "formats/torch_save/unshare.hpp"
#include "lib/read/side_files.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::Value;
using torch_save::Leaf;

class RankFileWriter {
 public:
  RankFileWriter(const WriteJob& job, CopyPlan& plan)
      : job_(job), checkpoint_(job.checkpoint()), layout_(job.layout), archives_(plan) {
    for (const Entry& entry : checkpoint_.entries()) {
      by_stored_key_.emplace(entry.stored_key(), &entry);
    }
  }

  /// Rank 0's file is the pattern for every new one.
  void add_files(std::string_view kind) {
    const std::shared_ptr<const Readable> pattern = checkpoint_.origin().folder.open(
        FileName{kind, *checkpoint_.world_size(), /*rank=*/0}.spelled());
    const bool wanted =
        std::any_of(checkpoint_.entries().begin(), checkpoint_.entries().end(),
                    [&](const Entry& entry) { return entry.stored_key().starts_with(kind); });
    if (!pattern || !wanted) return;
    for (int rank = 0; rank < layout_.world_size; ++rank) {
      job_.source.runtime().check_cancelled();
      add_file({kind, layout_.world_size, rank}, pattern);
    }
  }

  void finish() {
    for (const Entry& entry : checkpoint_.entries()) {
      if (!written_.contains(&entry)) {
        throw_cannot_run(
            "{} is not in rank 0's file, so its place in new rank files is unknown; `shardkit "
            "convert --to dcp` can write it",
            quote(entry.key));
      }
    }
    archives_.finish();
    if (lost_replicate_axis_) {
      job_.warnings.add(make_finding(
          Code::mesh_lost,
          {.message = fmt::format(
               "the mesh had a replicate axis, and is now 1 x {}; use --layout to keep one",
               layout_.world_size)}));
    }
  }

 private:
  void add_file(const FileName& name, const std::shared_ptr<const Readable>& pattern) {
    torch_save::Archive archive(pattern);
    Retargeter retargeter(archive, archives_, *checkpoint_.world_size(), layout_.world_size,
                          layout_.mesh ? std::optional(layout_.mesh->sizes) : std::nullopt,
                          name.rank);
    torch_save::unshare_containers(archive);
    std::vector<Leaf> leaves =
        torch_save::flatten(archive.root(), {std::string(name.kind)}, archive.budget());
    // Backwards, so that removing one leaves the positions of the others as they are.
    std::reverse(leaves.begin(), leaves.end());
    for (const Leaf& leaf : leaves) {
      if (leaf.siblings == nullptr) throw_cannot_run("{} holds no state dict", name.spelled());
      const auto found = by_stored_key_.find(join_path(leaf.path));
      if (found == by_stored_key_.end()) {
        remove(leaf);
        continue;
      }
      const Entry& entry = *found->second;
      written_.insert(&entry);
      leaf.siblings->at(leaf.position) =
          value_for(entry, leaf.value, name.rank, archive, retargeter);
      if (entry.key != entry.stored_key()) rename(leaf, entry, archive);
    }
    lost_replicate_axis_ = lost_replicate_axis_ || retargeter.lost_replicate_axis();
    archives_.adopt_file(archive);
    archives_.end_file(name.spelled(), archive.root());
  }

  static void remove(const Leaf& leaf) {
    if (leaf.position >= leaf.siblings->size()) return;
    const auto value = leaf.siblings->begin() + static_cast<int64_t>(leaf.position);
    if (leaf.path.back().enters_list()) {
      *value = Value();
    } else {
      // In a dict, the key comes just before its value.
      leaf.siblings->erase(value - 1, value + 1);
    }
  }

  static void rename(const Leaf& leaf, const Entry& entry, torch_save::Archive& archive) {
    if (leaf.path.back().enters_list() || entry.path().back().enters_list() ||
        !std::equal(leaf.path.begin(), leaf.path.end() - 1, entry.path().begin(),
                    entry.path().end() - 1)) {
      throw_cannot_run(
          "in rank files --rename can change only the innermost name, not make {} of {}",
          quote(entry.key), quote(entry.stored_key()));
    }
    leaf.siblings->at(leaf.position - 1) =
        torch_save::dict_key(archive.document(), entry.path().back());
  }

  Value value_for(const Entry& entry, Value old, int rank, torch_save::Archive& archive,
                  Retargeter& retargeter) {
    const DType dtype = job_.dtype(entry);
    if (const std::optional<torch_save::ForeignTensor> foreign =
            torch_save::as_foreign_tensor(old)) {
      if (const std::optional<torch_save::DTensorParts> parts = as_dtensor(*foreign)) {
        return retargeter.dtensor(old, *parts, entry, dtype,
                                  layout_.holdings[checkpoint_.position_of(entry)].placements);
      }
      if (is_sharded_tensor(*foreign)) return retargeter.sharded_tensor(old, entry, dtype);
    }
    std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(old);
    if (!tensor) return old;
    Box box = whole_box(entry.shape);
    if (entry.traits().joined_from_ranks) {
      box.sizes[0] /= layout_.world_size;
      box.offsets[0] = rank * box.sizes[0];
    }
    tensor->dtype = dtype;
    return archives_.tensor(archive.document(), entry, box, std::move(*tensor));
  }

  const WriteJob& job_;
  const Checkpoint& checkpoint_;
  const Layout& layout_;
  torch_save::ArchiveSet archives_;
  std::unordered_map<std::string_view, const Entry*> by_stored_key_;
  std::set<const Entry*> written_;
  bool lost_replicate_axis_ = false;
};

std::shared_ptr<const Readable> config_for(const DataFile& file, int world_size) {
  try {
    Json config = parse_json(read_all(*file.content, kMiB));
    static_cast<void>(json_object(config, "it"));  // Throws unless it is an object.
    config["world_size"] = world_size;
    return std::make_shared<MemoryBytes>(dump_json(config, /*indent=*/4));
  } catch (const Fault& fault) {
    throw DamagedError(
        {make_finding(Code::bad_metadata, {.file = file.name, .message = fault.what()})});
  }
}

std::vector<DataFile> side_files_for(const WriteJob& job, int world_size) {
  const int old_world_size = *job.checkpoint().world_size();
  std::vector<DataFile> files;
  bool has_extra_state = false;
  for (DataFile& file : list_side_files(job.checkpoint())) {
    if (const std::optional<FileName> name = parse_name(file.name)) {
      has_extra_state = true;
      for (int rank = name->rank; rank < world_size; rank += old_world_size) {
        files.push_back(
            {.name = FileName{kExtraKind, world_size, rank}.spelled(), .content = file.content});
      }
    } else {
      if (file.name == kConfigFile) file.content = config_for(file, world_size);
      files.push_back(std::move(file));
    }
  }
  if (has_extra_state && world_size != old_world_size) {
    job.warnings.add(make_finding(
        Code::per_rank_state,
        {.message = fmt::format(
             "rank R gets the extra state of old rank R mod {}, so {}", old_world_size,
             world_size > old_world_size ? "random streams repeat between ranks; seed them anew"
                                         : "the random streams of the other ranks end here")}));
  }
  return files;
}

/// Whether every rank of a job of `world_size` gets back just the piece that it stored.
bool is_split_evenly(const Entry& entry, int world_size) {
  if (std::ssize(entry.chunks()) != world_size) return false;
  for (size_t i = 0; i < entry.boxes().size(); ++i) {
    if (entry.boxes()[i].size(0) * world_size != entry.shape[0]) return false;
  }
  return true;
}

/// For a source that has not been repadded: refuses flat state that cannot be cut without knowing
/// its padding, and warns of flat parameters that may need another.
void check_flat_parameters(const WriteJob& job) {
  const Checkpoint& source = job.checkpoint();
  const std::vector<std::string> padded = keys_where(source, [&](const Entry& entry) {
    return entry.traits().joined_from_ranks && !is_split_evenly(entry, job.layout.world_size);
  });
  if (!padded.empty()) {
    throw_cannot_run(
        "the files do not say how much of this flat optimizer state is padding: {}; {}",
        summarize_keys(padded), kFlatParamsHint);
  }
  const std::vector<std::string> flat = keys_where(source, is_flat);
  if (!flat.empty() && job.layout.world_size != source.world_size()) {
    job.warnings.add(
        make_finding(Code::flat_params,
                     {.message = fmt::format("under use_orig_params these need new padding: {}; {}",
                                             summarize_keys(flat), kFlatParamsHint)}));
  }
}

}  // namespace

CopyPlan plan_rank_files(const WriteJob& job) {
  if (job.options.repad_file.empty()) check_flat_parameters(job);
  CopyPlan plan;
  RankFileWriter writer(job, plan);
  for (const std::string_view kind : kEntryKinds) writer.add_files(kind);
  writer.finish();
  plan.add_side_files(side_files_for(job, job.layout.world_size));
  return plan;
}

}  // namespace shardkit::rank_files
