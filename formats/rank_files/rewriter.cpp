#include "formats/rank_files/rewriter.hpp"

#include <algorithm>
#include <deque>

#include "formats/pickle/access.hpp"
#include "formats/pickle/value_text.hpp"
#include "formats/rank_files/unsharded.hpp"
#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/module_versions.hpp"
#include "formats/torch_save/nesting.hpp"
#include "formats/torch_save/own_values.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/format/wrappers.hpp"

namespace shardkit::rank_files {
namespace {

std::vector<torch_save::Leaf> leaves_of(torch_save::Archive& archive, const FileSeries& series) {
  std::vector<torch_save::Leaf> leaves =
      torch_save::flatten(archive.root(), series.prefix(), archive.budget());
  series.set_shared_keys_apart(leaves);
  return leaves;
}

bool may_be_of_fsdp1(const FileSet& set, const Folder& folder) {
  if (!set.may_be_of_fsdp1 || !folder.has_file(kVerlConfigFile)) return set.may_be_of_fsdp1;
  const std::string config = read_head(*folder.open_existing(kVerlConfigFile), kMiB);
  return find_integer_members(config)["FSDP_version"] != 2;
}

void require_container(const torch_save::Leaf& leaf, const FileSeries& series) {
  if (leaf.siblings == nullptr) {
    throw_cannot_run("{} holds no state dict", printable(series.names[0]));
  }
}

void remove_leaf(const torch_save::Leaf& leaf) {
  if (leaf.position >= leaf.siblings->size()) return;
  const auto value = leaf.siblings->begin() + static_cast<int64_t>(leaf.position);
  if (leaf.path.back().enters_list()) {
    *value = pickle::Value();
  } else {
    // In a dict, the key comes just before its value.
    leaf.siblings->erase(value - 1, value + 1);
  }
}

/// The key that `entry` has in the dict which holds the leaf.
pickle::Value key_beside(const torch_save::Leaf& leaf, const Entry& entry,
                         torch_save::Archive& archive) {
  const NestingPath path = entry.unpack_path();
  if (leaf.path.back().enters_list() || path.back().enters_list() ||
      !std::equal(leaf.path.begin(), leaf.path.end() - 1, path.begin(), path.end() - 1)) {
    throw_cannot_run("in rank files {} can change only the innermost name, not make {} of {}",
                     entry.stored_key() == entry.key ? "--copy" : "--rename", quote(entry.key),
                     quote(join_path(leaf.path)));
  }
  return torch_save::dict_key(archive.document(), path.back());
}

/// One old rank's file, which is decoded only if a value of it is asked for.
class OldRankFile {
 public:
  OldRankFile(Folder folder, const FileSeries& series, int rank)
      : folder_(std::move(folder)), series_(series), rank_(rank) {}

  /// Returns the value at `path`, which lives as long as this object.
  pickle::Value value_at(const NestingPath& path) {
    if (!archive_) {
      archive_ =
          std::make_unique<torch_save::Archive>(folder_.open_existing(series_.names.at(rank_)));
      for (const torch_save::Leaf& leaf : leaves_of(*archive_, series_)) {
        values_.emplace(join_path(leaf.path), leaf.value);
      }
    }
    const std::string key = join_path(path);
    const pickle::Value value = values_.at(key);
    // Of a plain tensor, only the attributes go into the new file as they are.
    const pickle::Value kept = torch_save::as_plain_tensor(value)
                                   ? torch_save::attributes_of(value).value_or(pickle::Value())
                                   : value;
    pickle::for_each_persistent(kept, archive_->budget(), [&](pickle::Value /*id*/) {
      throw_cannot_run(
          "{} differs between ranks and is an object with tensors inside, which cannot be moved to "
          "another rank's file; with --exclude '@*' every rank gets rank 0's",
          quote(key));
    });
    return value;
  }

 private:
  Folder folder_;
  const FileSeries& series_;
  int rank_;
  std::unique_ptr<torch_save::Archive> archive_;
  std::map<std::string, pickle::Value> values_;
};

}  // namespace

/// Rank 0's file with the changes that are alike on every new rank. Making those once, and undoing
/// only each rank's own, takes a fraction of the time of decoding the file for every rank.
struct Rewriter::Template {
  struct Place {
    torch_save::Leaf leaf;
    const Entry* entry = nullptr;  ///< Null if the leaf is not selected.
    std::vector<const Entry*> copies;
    std::optional<DTensorFrame> frame;  ///< It has taken the place of the leaf's value.
    /// With a frame: a DTensor of its shape and distribution, whose boxes serve for both.
    const Entry* cut_like = nullptr;
  };

  Template(const Folder& folder, const FileSeries& of)
      : series(of), archive(folder.open_existing(of.names[0])), budget(archive.budget()) {}

  const FileSeries& series;
  torch_save::Archive archive;
  /// Backwards, so that removing one leaves the positions of the others as they are.
  std::vector<Place> places;
  pickle::Document::Snapshot snapshot;
  WorkBudget budget;  ///< What the archive had left at the time of the snapshot.
  bool may_keep_storages = true;
};

Rewriter::~Rewriter() = default;

Rewriter::Rewriter(const WriteJob& job, const FileSet& set)
    : job_(job),
      set_(set),
      folder_(job.state_dict().origin().folder),
      meshes_(job.layout, !job.options.layout.mesh.empty(), set, may_be_of_fsdp1(set, folder_)) {
  for (const Entry& entry : job.state_dict().entries()) {
    const std::string* original = job.edits.original_of(entry);
    if (original == nullptr) {
      by_stored_key_.emplace(entry.stored_key(), &entry);
    } else if (set.naming == FileSet::Naming::torch_checkpointing) {
      throw_cannot_run(
          "--copy cannot add to torch_checkpointing's files; `shardkit convert --to dcp` can write "
          "them");
    } else {
      copies_[*original].push_back(&entry);
    }
  }
  std::deque<torch_save::Archive> templates;
  std::set<const Entry*> placed;
  std::map<const Entry*, torch_save::DTensorFields> dtensors;
  for (const FileSeries& series : set.series) {
    if (series.content != FileSeries::Content::state_dict) continue;
    const auto may_be_in_series = [&](const Entry& entry) {
      return !series.has_prefix || entry.stored_key().starts_with(series.stem + ".");
    };
    if (!is_safe_path(series.names[0]) ||
        std::ranges::none_of(job.state_dict().entries(), may_be_in_series)) {
      continue;
    }
    torch_save::Archive& archive = templates.emplace_back(folder_.open_existing(series.names[0]));
    const size_t placed_before = placed.size();
    for (const torch_save::Leaf& leaf : leaves_of(archive, series)) {
      std::vector<const Entry*> entries = copies_of(leaf);
      if (const Entry* own = entry_stored_as(join_path(leaf.path))) entries.push_back(own);
      if (entries.empty()) continue;
      require_container(leaf, series);
      const std::optional<torch_save::ForeignTensor> foreign =
          torch_save::as_foreign_tensor(leaf.value);
      const auto parts = foreign ? as_dtensor(*foreign) : std::nullopt;
      for (const Entry* entry : entries) {
        placed.insert(entry);
        if (parts) {
          meshes_.add(*parts, *entry);
          dtensors.emplace(entry, *parts);
        } else {
          note_other_value(*entry, leaf.value, archive);
        }
      }
    }
    if (placed.size() > placed_before) written_series_.push_back(&series);
  }
  check_entries_without_place(placed);
  meshes_.decide(job.warnings);
  for (const auto& [entry, parts] : dtensors) distribute(*entry, parts);
}

void Rewriter::distribute(const Entry& entry, const torch_save::DTensorFields& parts) {
  const NewMesh& mesh = meshes_.of(parts.mesh);
  const std::vector<Placement> placements = mesh.placements_for(parts);
  // A layout file has a placement for each axis of the job, also those that a slice lacks.
  std::vector<Placement> in_job(mesh.job.sizes.size());
  for (size_t i = 0; i < placements.size(); ++i) in_job[mesh.axes[i]] = placements[i];
  const std::vector<Placement>& wanted =
      job_.layout.holdings[job_.state_dict().position_of(entry)].placements;
  if (!wanted.empty() && wanted != in_job) {
    throw_cannot_retarget(entry.key,
                          "the layout gives it other placements than the job that saved it");
  }
  distributions_[&entry] = {&mesh, placements};
}

bool Rewriter::is_stored_whole(const Entry& entry) const {
  return !distributions_.contains(&entry) && !sharded_tensors_.contains(&entry) &&
         !entry.traits().joined_from_ranks;
}

Box Rewriter::box_on_rank(const Entry& entry, int rank) const {
  if (is_stored_whole(entry)) return whole_box(entry.shape);
  if (const NewDistribution* dtensor = distribution_of(entry)) {
    std::vector<Box> boxes =
        torch_save::dtensor_boxes(entry.shape, dtensor->mesh->own_axes().sizes, dtensor->placements,
                                  dtensor->mesh->coordinate_of(rank));
    if (boxes.size() > 1) throw_cannot_retarget(entry.key, "its strided shard is not contiguous");
    return std::move(boxes[0]);
  }
  const int shards =
      entry.traits().joined_from_ranks ? job_.layout.flat_shards() : job_.layout.world_size;
  return rows_of_shard(entry.shape, shards, rank % shards);
}

void Rewriter::check_entries_without_place(const std::set<const Entry*>& placed) const {
  for (const Entry& entry : job_.state_dict().entries()) {
    if (placed.contains(&entry) || plain_key_of_per_rank_value(entry.stored_key())) continue;
    throw_cannot_run(
        "{} is not in rank 0's file, so its place in new rank files is unknown; `shardkit "
        "convert --to dcp` can write it",
        quote(entry.key));
  }
}

void Rewriter::report_per_rank_values() const {
  // A key that is left out takes the other ranks' values with it, and one that is set replaces
  // them.
  std::set<std::string> keys;
  bool is_any_left_out = false;
  for (const auto& [own_key, key] : set_.per_rank_keys) {
    const Entry* entry = entry_stored_as(key);
    if (entry != nullptr ? job_.edits.new_value_of(*entry) != nullptr : !copies_.contains(key)) {
      continue;
    }
    const bool is_left_out = entry_stored_as(own_key) == nullptr;
    if (is_left_out || job_.layout.world_size != set_.saving_ranks) keys.insert(key);
    is_any_left_out = is_any_left_out || is_left_out;
  }
  if (keys.empty()) return;
  const RankDifferences differences = compare_ranks(set_.saving_ranks, "", [&](int rank) {
    job_.source.runtime().check_cancelled();
    OwnValues values;
    for (const FileSeries* series : written_series_) {
      torch_save::Archive archive(folder_.open_existing(series->names.at(rank)));
      torch_save::list_own_values(archive, leaves_of(archive, *series), keys, values);
    }
    return values;
  });
  report_rank_differences(
      differences,
      is_any_left_out
          ? "a rank whose own value is left out gets rank 0's"
          : fmt::format("rank R gets the values of old rank R mod {}", set_.saving_ranks),
      job_.warnings);
}

const Entry* Rewriter::per_rank_value_at(const torch_save::Leaf& leaf, int old_rank) const {
  if (set_.naming == FileSet::Naming::verl || set_.per_rank_keys.empty()) return nullptr;
  return entry_stored_as(join_path(path_of_per_rank_value(leaf.path, old_rank)));
}

void Rewriter::note_other_value(const Entry& entry, pickle::Value value,
                                torch_save::Archive& archive) {
  const std::optional<torch_save::ForeignTensor> foreign = torch_save::as_foreign_tensor(value);
  if (foreign && is_sharded_tensor(*foreign)) {
    if (job_.layout.mesh && job_.layout.mesh->sizes.back() != job_.layout.world_size) {
      throw_cannot_run("{} is a ShardedTensor, which has no mesh; give --world-size",
                       quote(entry.key));
    }
    if (foreign->state.sequence(torch_save::kShardedStateSize)[torch_save::kLocalShards]
            .sequence()
            .empty() ||
        entry.traits().split_dim != 0) {
      throw_cannot_retarget(entry.key,
                            "it is a ShardedTensor that is not split by rows from rank 0 on");
    }
    sharded_tensors_.insert(&entry);
  } else if (!torch_save::as_plain_tensor(value) &&
             torch_save::holds_sharded_tensor(archive, value)) {
    throw_cannot_run(
        "{} is an object with sharded tensors inside, which cannot be cut anew; leave it out with "
        "--exclude",
        quote(entry.key));
  }
}

const Entry* Rewriter::entry_stored_as(const std::string& key) const {
  const auto found = by_stored_key_.find(key);
  return found != by_stored_key_.end() ? found->second : nullptr;
}

std::vector<const Entry*> Rewriter::copies_of(const torch_save::Leaf& leaf) const {
  const auto found = copies_.find(join_path(leaf.path));
  return found != copies_.end() ? found->second : std::vector<const Entry*>();
}

const NewDistribution* Rewriter::distribution_of(const Entry& entry) const {
  const auto found = distributions_.find(&entry);
  return found != distributions_.end() ? &found->second : nullptr;
}

std::optional<DTensorFrame> Rewriter::frame_for(const Entry& entry, pickle::Value value,
                                                pickle::Document& document) const {
  const std::optional<torch_save::ForeignTensor> foreign = torch_save::as_foreign_tensor(value);
  const auto parts = foreign ? as_dtensor(*foreign) : std::nullopt;
  if (!parts) return std::nullopt;
  return dtensor_frame(document, value, *parts, entry, job_.dtype(entry),
                       distributions_.at(&entry).placements);
}

std::unique_ptr<Rewriter::Template> Rewriter::make_template(const FileSeries& series) const {
  auto made = std::make_unique<Template>(folder_, series);
  torch_save::Archive& archive = made->archive;
  torch_save::unshare_containers(archive);
  const auto is_renamed = [](const Entry& entry) { return entry.key != entry.stored_key(); };
  if (std::ranges::any_of(job_.state_dict().entries(), is_renamed)) {
    torch_save::follow_modules(archive, series.prefix(), [&](const torch_save::Leaf& leaf) {
      const Entry* entry = entry_stored_as(join_path(leaf.path));
      return entry != nullptr ? std::optional(entry->unpack_path()) : std::nullopt;
    });
  }
  std::map<Shape, const Entry*> by_shape;
  const auto first_cut_like = [&](const Entry* entry) {
    const Entry* first = by_shape.try_emplace(entry->shape, entry).first->second;
    return distributions_.at(first) == distributions_.at(entry) ? first : entry;
  };
  for (const torch_save::Leaf& leaf : leaves_of(archive, series)) {
    require_container(leaf, series);
    Template::Place place{leaf, entry_stored_as(join_path(leaf.path)), copies_of(leaf)};
    if (place.entry != nullptr) {
      place.frame = frame_for(*place.entry, leaf.value, archive.document());
    }
    if (place.frame) {
      leaf.siblings->at(leaf.position) = place.frame->value;
      place.cut_like = first_cut_like(place.entry);
    }
    made->places.push_back(std::move(place));
  }
  std::ranges::reverse(made->places);
  made->snapshot = archive.document().snapshot();
  made->budget = archive.budget();
  return made;
}

std::unique_ptr<Rewriter::Template> Rewriter::borrow_template(const FileSeries& series) const {
  std::unique_ptr<Template> idle;
  {
    const std::lock_guard lock(mutex_);
    // The series are written one after another, so an earlier one's templates have served.
    std::erase_if(idle_templates_, [&](const auto& one) { return &one->series != &series; });
    if (!idle_templates_.empty()) {
      idle = std::move(idle_templates_.back());
      idle_templates_.pop_back();
    }
  }
  if (!idle) return make_template(series);
  idle->archive.document().restore(idle->snapshot);
  idle->archive.budget() = idle->budget;
  return idle;
}

void Rewriter::add_file(torch_save::ArchiveSet& archives, const FileSeries& series, int rank,
                        const std::string& name) const {
  job_.source.runtime().check_cancelled();
  std::unique_ptr<Template> borrowed = borrow_template(series);
  torch_save::Archive& archive = borrowed->archive;
  set_.devices.move(archive, rank);
  Retargeter retargeter(archive, archives, meshes_, set_.devices, rank);
  const int old_rank = rank % set_.saving_ranks;
  OldRankFile old_file(folder_, series, old_rank);
  std::map<const Entry*, Box> boxes;
  const auto box_of = [&](const Entry& entry) -> const Box& {
    const auto [found, is_new] = boxes.try_emplace(&entry);
    if (is_new) found->second = box_on_rank(entry, rank);
    return found->second;
  };
  for (const Template::Place& place : borrowed->places) {
    const torch_save::Leaf& leaf = place.leaf;
    const auto value_of = [&](const Entry& entry) {
      // A value that was set holds for all ranks.
      const Entry* own =
          job_.edits.new_value_of(entry) == nullptr ? per_rank_value_at(leaf, old_rank) : nullptr;
      const Entry& source = own != nullptr ? *own : entry;
      const pickle::Value old = own != nullptr ? old_file.value_at(leaf.path) : leaf.value;
      const std::optional<DTensorFrame> frame =
          &source == place.entry ? place.frame : frame_for(source, old, archive.document());
      if (!frame) return value_for(source, old, rank, archive, archives, retargeter);
      retargeter.fill_dtensor(*frame, source, job_.dtype(source),
                              box_of(&source == place.entry ? *place.cut_like : source));
      return frame->value;
    };
    for (const Entry* copy : place.copies) {
      const pickle::Value key = key_beside(leaf, *copy, archive);
      leaf.siblings->insert(leaf.siblings->end(), {key, value_of(*copy)});
    }
    if (place.entry == nullptr) {
      remove_leaf(leaf);
      continue;
    }
    leaf.siblings->at(leaf.position) = value_of(*place.entry);
    if (place.entry->key != place.entry->stored_key()) {
      leaf.siblings->at(leaf.position - 1) = key_beside(leaf, *place.entry, archive);
    }
  }
  // Looking for old storages takes a walk through the whole pickle. No rank keeps one of which
  // rank 0 has no need.
  if (borrowed->may_keep_storages) {
    const size_t new_count = archives.storage_count();
    if (job_.edits.is_selected) {
      archives.adopt_values(archive, archive.root(), series.names[0], /*blanks_unviewed=*/true);
    } else {
      archives.adopt_file(archive);
    }
    if (rank == 0) borrowed->may_keep_storages = archives.storage_count() > new_count;
  }
  archives.end_file(name, archive.root());
  const std::lock_guard lock(mutex_);
  idle_templates_.push_back(std::move(borrowed));
}

pickle::Value Rewriter::value_for(const Entry& entry, pickle::Value old, int rank,
                                  torch_save::Archive& archive, torch_save::ArchiveSet& archives,
                                  Retargeter& retargeter) const {
  const DType dtype = job_.dtype(entry);
  if (sharded_tensors_.contains(&entry) && torch_save::as_foreign_tensor(old)) {
    return retargeter.sharded_tensor(old, entry, dtype, job_.layout.world_size);
  }
  std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(old);
  if (!tensor) {
    const std::string* json = job_.edits.new_value_of(entry);
    return json == nullptr ? old : pickle::value_from_json(old, *json, archive.document());
  }
  // A wrapper that only this rank has lies in another file than `archive`, and cannot be kept.
  if (keeps_records(job_, entry) && entry.chunks()[0].rank == 0) return old;
  tensor->dtype = dtype;
  const pickle::Value elements =
      archives.tensor(archive.document(), entry, box_on_rank(entry, rank), std::move(*tensor));
  return torch_save::with_elements(old, elements, archive.document());
}

}  // namespace shardkit::rank_files
