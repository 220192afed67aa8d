
#include <algorithm>
#include <set>
#include <unordered_map>

#include "formats/rank_files/discovery.hpp"
#include "formats/rank_files/unsharded.hpp"
#include "formats/torch_save/counter_copies.hpp"
#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/text.hpp"
#include "lib/format/format.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::rank_files {
namespace {

using torch_save::DTensorFields;
using torch_save::Importer;
using torch_save::Leaf;
using torch_save::LocalShard;

/// The one dim that a tensor is split on, if one rank's shards show that there is just one.
std::optional<size_t> split_dim_of(const torch_save::ForeignTensor& tensor,
                                   std::span<const LocalShard> shards) {
  if (const std::optional<DTensorFields> parts = as_dtensor(tensor)) {
    return only_sharded_dim(parts->placements);
  }
  const auto holds_whole_rows = [&](const LocalShard& shard) {
    return same_dims(Dims(shard.box.sizes).subspan(1), Dims(tensor.shape).subspan(1));
  };
  const bool by_rows =
      !tensor.shape.empty() && std::all_of(shards.begin(), shards.end(), holds_whole_rows);
  return by_rows ? std::optional<size_t>(0) : std::nullopt;
}

/// FSDP1 has no strided shards. Its optimizer's own state dict, which numbers the parameters, has
/// only plain tensors.
bool rules_out_fsdp1(const Leaf& leaf, const torch_save::ForeignTensor& tensor) {
  const std::optional<DTensorFields> parts = as_dtensor(tensor);
  if (!parts) return false;
  const auto is_strided = [](const Placement& placement) { return placement.split_factor > 1; };
  const auto numbers_a_parameter = [](const PathStep& step, const PathStep& next) {
    return step == PathStep("state") && next.kind() == PathStep::Kind::integer_key;
  };
  return std::ranges::any_of(parts->placements, is_strided) ||
         std::ranges::adjacent_find(leaf.path, numbers_a_parameter) != leaf.path.end();
}

class RankFileReader {
 public:
  RankFileReader(StateDictBuilder& builder, FileSet& set, Prober& prober)
      : builder_(builder),
        set_(set),
        prober_(prober),
        flat_state_(builder),
        replica_size_(set.world_size()) {}

  void read_series(const FileSeries& series, int threads) {
    // The state dicts since the latest rank that has none.
    std::vector<torch_save::RankFile> pending;
    const auto import_pending = [&] {
      if (pending.empty()) return;
      torch_save::import_files(builder_, pending, threads, [&](size_t i, Importer& importer) {
        add_entries(importer, series, pending[i].rank);
      });
      pending.clear();
    };
    for (int rank = 0; rank < std::ssize(series.names); ++rank) {
      // With the prefix, a lost optimizer file does not stand in the way of the weights.
      const IndexFile file{.name = series.names[rank],
                           .key_prefix = series.has_prefix ? series.stem + "." : ""};
      if (file.name.empty()) {
        import_pending();
        // An index lists every file that was saved.
        if (set_.naming == FileSet::Naming::custom) report_unnamed_file(series, rank);
      } else if (series.content == FileSeries::Content::state_dict) {
        pending.push_back({file, rank});
      } else if (is_torch_file(file.name)) {
        torch_save::import_file(builder_, file, rank, [&](Importer& importer) {
          // Files whose numbers may not be ranks may be those of several saves.
          if (set_.naming != FileSet::Naming::custom || frameworks().rank_of_file(file.name)) {
            counters_.add_all(importer, series.stem);
          }
        });
      } else {
        read_index_file(builder_, file, [](const std::shared_ptr<const Readable>& /*content*/) {});
      }
    }
    import_pending();
  }

  void read_bare_item(ItemIndex& index, const FileSeries& series) {
    try {
      for (const Mesh& mesh : read_bare_shards(builder_, index, series)) note_mesh(mesh);
    } catch (const Fault& fault) {
      builder_.report(make_finding(fault.code_or(Code::bad_metadata),
                                   {.file = kItemIndexFile, .message = fault.what()}),
                      KeyScope());
      builder_.mark_incomplete();
    }
  }

  void finish() {
    flat_state_.finish(replica_size_);
    set_.devices.find_period(set_.saving_ranks);
    for (const Entry& entry : builder_.entries_of_origin()) {
      if (auto key = plain_key_of_per_rank_value(entry.key)) set_.per_rank_keys[entry.key] = *key;
    }
  }

 private:
  /// Where a key was first seen.
  struct Owner {
    const FileSeries* series = nullptr;
    int64_t stage = 0;
  };

  /// Gives the origin the mesh with the most axes among those that span the job.
  void note_mesh(const Mesh& mesh) {
    std::vector<MeshAxis>& axes = builder_.origin().mesh;
    if (volume(mesh.sizes) != set_.world_size() || mesh.sizes.size() < 2 ||
        mesh.sizes.size() <= axes.size()) {
      return;
    }
    axes.clear();
    for (size_t i = 0; i < mesh.sizes.size(); ++i) {
      // --mesh needs names, and ignores them where the saved axes have none.
      axes.push_back({.name = i < mesh.names.size() ? mesh.names[i] : fmt::format("axis{}", i),
                      .size = static_cast<int>(mesh.sizes[i])});
    }
  }

  [[nodiscard]] bool is_torch_file(const std::string& name) const {
    if (parse_verl_name(name)) return true;
    const std::shared_ptr<const Readable> content = builder_.origin().folder.open(name);
    if (!content) return false;
    const std::string head = read_head(*content, Format::kHeadSize);
    const bool is_named_so = ends_with_any(name, {".pt", ".pth"});
    return (head.starts_with(zip::kMagic) && head.find("data.pkl") != std::string::npos) ||
           (is_named_so && (head.starts_with('P') || !describe_impostor(head).empty()));
  }

  void report_unnamed_file(const FileSeries& series, int rank) {
    const auto known =
        std::ranges::find_if(series.names, [](const std::string& name) { return !name.empty(); });
    builder_.report(make_finding(Code::missing_file,
                                 {.message = fmt::format("rank {} of {} has no file like {}", rank,
                                                         set_.world_size(), quote(*known))}));
    builder_.mark_incomplete();
  }

  void require_saved_by(const Saver& saver, int rank) const {
    const bool is_of_another_job = set_.knows_world_size && saver.world_size != set_.world_size();
    if (set_.naming == FileSet::Naming::verl || (saver.rank == rank && !is_of_another_job)) return;
    throw_damage(Code::record_mismatch,
                 "it should be from rank {} of {}, but rank {} of {} saved it", rank,
                 set_.world_size(), saver.rank, saver.world_size);
  }

  /// Values under one key are joined, or taken for copies, so they must be the same value.
  void require_one_owner(const std::string& key, const Owner& owner, bool is_sharded) {
    const Owner& first = owners_.try_emplace(key, owner).first->second;
    if (first.series != owner.series) {
      throw_cannot_run("the files {} have the key {} too", quote(first.series->stem), quote(key));
    }
    if (is_sharded && first.stage != owner.stage) {
      throw_cannot_run("{} is on two pipeline stages, whose files cannot be joined", quote(key));
    }
  }

  void add_entries(Importer& importer, const FileSeries& series, int rank) {
    std::vector<Leaf> leaves = importer.leaves(series.prefix());
    series.set_shared_keys_apart(leaves);
    const std::optional<Saver> saver = find_saver(leaves);
    if (saver) {
      require_saved_by(*saver, rank);
      note_mesh(saver->mesh);
      // Tensors that are all replicated say nothing of how the optimizer is sharded.
      const bool shows_sharding = saver->replica_size > 1 || saver->mesh.sizes.size() > 1;
      if (shows_sharding && saver->world_size == set_.world_size()) {
        replica_size_ = saver->replica_size;
      }
    }
    std::set<std::string> flat_keys;
    if (set_.naming != FileSet::Naming::torch_checkpointing) {
      const bool is_an_optimizer = set_.naming == FileSet::Naming::verl && series.stem == "optim";
      flat_keys = find_flat_state(leaves, is_an_optimizer);
    }
    // Files whose names follow no pattern were grouped by their keys, which are not compared here.
    if (saver && series.pattern) prober_.confirm(importer.file().name, *saver);

    importer.for_each_leaf(leaves, [&](const Leaf& leaf) {
      std::string key = join_path(leaf.path);
      const std::optional<torch_save::ForeignTensor> foreign =
          torch_save::as_foreign_tensor(leaf.value);
      const auto shards = foreign ? local_shards(*foreign) : std::nullopt;
      require_one_owner(key, {&series, saver ? saver->stage : 0}, shards.has_value());
      if (shards) {
        add_sharded(importer, leaf, std::move(key), *foreign, *shards);
        if (rank == 0 && set_.may_be_of_fsdp1) {
          set_.may_be_of_fsdp1 = !rules_out_fsdp1(leaf, *foreign);
        }
        for (const LocalShard& shard : *shards) {
          set_.devices.add_location(rank, shard.tensor.storage.location);
        }
        return;
      }
      if (const auto tensor = torch_save::as_plain_tensor(leaf.value)) {
        set_.devices.add_location(rank, tensor->storage.location);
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
    // verl keeps all per-rank values in files of extra state.
    if (hides_shards || set_.naming == FileSet::Naming::verl) {
      importer.add_whole(leaf.path, leaf.value);
    } else {
      importer.add_whole(per_rank_values_.path_for(importer.archive(), leaf, rank), leaf.value);
    }
  }

  void add_sharded(Importer& importer, const Leaf& leaf, std::string key,
                   const torch_save::ForeignTensor& tensor, std::span<const LocalShard> shards) {
    constexpr size_t kShardCost = 256;
    EntryInfo info{.key = std::move(key), .dtype = tensor.dtype, .shape = tensor.shape};
    std::optional<size_t> position = builder_.find_declared(info);
    if (!position) {
      const Entry entry(std::move(info), leaf.path,
                        {.split_dim = split_dim_of(tensor, shards),
                         .unwrapped = !shards.empty() && shards[0].tensor.unwrapped,
                         .requires_grad = tensor.requires_grad,
                         .wrapper_type = shards.empty() ? "" : shards[0].tensor.wrapper_type});
      position = builder_.declare(entry, importer.file().name);
    }
    importer.archive().budget().spend(kShardCost * shards.size());
    for (const LocalShard& shard : shards) {
      builder_.add_chunk(*position, shard.box, importer.tensor_chunk(shard.tensor));
    }
  }

  StateDictBuilder& builder_;
  FileSet& set_;
  Prober& prober_;
  FlatStateJoiner flat_state_;
  torch_save::CounterCopies counters_{builder_};
  PerRankValueFinder per_rank_values_;
  int replica_size_;
  std::unordered_map<std::string, Owner> owners_;
};

void report_stray_and_absent_files(StateDictBuilder& builder, const FileSet& set) {
  for (const std::string& name : set.strays) {
    builder.report(make_finding(
        Code::unread, {.file = name,
                       .message = fmt::format("the job had {}, so it may be left from another save",
                                              count_of(set.world_size(), "rank"))}));
  }
  for (const auto& [skeleton, count] : set.series_with_gaps) {
    builder.report(make_finding(
        Code::rank_hole,
        {.message = fmt::format("if the numbers in {} are ranks, only {} of {} have such a file",
                                quote(skeleton), count, set.saving_ranks)}));
  }
  if (set.series.empty() || set.saving_ranks == set.world_size()) return;
  builder.report(make_finding(
      Code::rank_hole, {.message = fmt::format(
                            "only the first {} of {} ranks have files; they are one whole replica",
                            set.saving_ranks, set.world_size())}));
}

void describe_origin(Origin& origin, const FileSet& set) {
  origin.likely_writer = "torch.save on each rank";
  if (set.naming == FileSet::Naming::torch_checkpointing) {
    origin.likely_writer = "torch_checkpointing";
  } else if (set.naming == FileSet::Naming::verl && origin.folder.has_file(kVerlConfigFile)) {
    origin.likely_writer = "verl";
  }
  if (!set.series.empty()) origin.world_size = set.world_size();
  // Claiming the files of other saves keeps them from being checked or copied as side files.
  origin.other_saves.insert(set.other_saves.begin(), set.other_saves.end());
  origin.other_saves.insert(set.strays.begin(), set.strays.end());
  for (const FileSeries& series : set.series) {
    if (series.content != FileSeries::Content::per_rank_state) continue;
    origin.carried_files.insert(series.names.begin(), series.names.end());
  }
}

void discover_and_read(StateDictBuilder& builder, const std::string& named_file, Prober& prober,
                       int threads) {
  Discovery found = discover_files(builder, named_file, prober);
  const auto set = std::make_shared<FileSet>(std::move(found.set));
  RankFileReader reader(builder, *set, prober);
  for (const FileSeries& series : set->series) {
    if (series.content == FileSeries::Content::bare_shards) {
      reader.read_bare_item(*found.index, series);
    } else {
      reader.read_series(series, threads);
    }
  }
  reader.finish();
  report_stray_and_absent_files(builder, *set);
  describe_origin(builder.origin(), *set);
  builder.origin().extras = set;
}

}  // namespace

void read_folder(StateDictBuilder& builder, const std::string& named_file, int threads) {
  const StateDictBuilder untouched = builder;
  Prober prober(builder.origin().folder, threads);
  prober.start_guessing();
  try {
    discover_and_read(builder, named_file, prober, threads);
    if (!prober.has_open_guesses()) return;
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    if (!prober.has_open_guesses()) throw;
  }
  // Some file is not what it was taken for, which may change what all the names mean.
  builder = untouched;
  prober.stop_guessing();
  discover_and_read(builder, named_file, prober, threads);
}

}  // namespace shardkit::rank_files
