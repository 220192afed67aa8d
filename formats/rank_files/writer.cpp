#include <functional>
#include <mutex>

#include "formats/rank_files/item_index.hpp"
#include "formats/rank_files/rewriter.hpp"
#include "formats/rank_files/unsharded.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit::rank_files {
namespace {

/// Bytes that are made when they are first read, and freed once a read has reached their end.
class RemadeBytes final : public Readable {
 public:
  using Make = std::function<std::shared_ptr<const Readable>()>;

  /// `make` must give `size` bytes, and the same ones each time, or else throw.
  RemadeBytes(int64_t size, Make make) : size_(size), make_(std::move(make)) {}

  [[nodiscard]] int64_t size() const override { return size_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    const std::lock_guard lock(mutex_);
    if (!bytes_) bytes_ = make_();
    bytes_->read(offset, into);
    if (offset + std::ssize(into) == size_) bytes_.reset();
  }

  int64_t size_;
  Make make_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Readable> bytes_;
};

/// Each rank's pickle lists every rank, so together the pickles grow with the square of the ranks.
/// Past a sixteenth of the job's memory the planner keeps only a pickle's size, and makes it again
/// when it is written.
class FilePlanner {
 public:
  FilePlanner(std::shared_ptr<const Rewriter> rewriter, CopyPlan& plan, int64_t memory_bytes)
      : rewriter_(std::move(rewriter)),
        plan_(plan),
        archives_(plan),
        spare_bytes_(memory_bytes / 16) {}

  void add(const FileSeries& series, int rank, const std::string& name) {
    const size_t first = plan_.attachments.size();
    rewriter_->add_file(archives_, series, rank, name);
    // A file starts with its pickle.
    std::shared_ptr<const Readable>& start = plan_.attachments.at(first).content;
    spare_bytes_ -= start->size();
    if (spare_bytes_ >= 0) return;
    const int64_t size = start->size();
    start = std::make_shared<RemadeBytes>(size, [rewriter = rewriter_, &series, rank, name, size] {
      return blame_changed_files(rewriter->source_store(), [&] {
        CopyPlan scratch;
        torch_save::ArchiveSet archives(scratch);
        rewriter->add_file(archives, series, rank, name);
        std::shared_ptr<const Readable> remade = scratch.attachments.at(0).content;
        if (remade->size() != size) throw_cannot_run("the source has changed since it was opened");
        return remade;
      });
    });
  }

  void finish() { archives_.finish(); }

 private:
  std::shared_ptr<const Rewriter> rewriter_;
  CopyPlan& plan_;
  torch_save::ArchiveSet archives_;
  int64_t spare_bytes_;  ///< How much more may be kept.
};

void refuse_bare_shards(const WriteJob& job, const FileSet& set) {
  for (const FileSeries& series : set.series) {
    if (series.content != FileSeries::Content::bare_shards) continue;
    const auto is_in_series = [&](const Entry& entry) {
      return entry.stored_key().starts_with(series.stem + ".");
    };
    if (keys_where(job.state_dict(), is_in_series).empty()) continue;
    throw_cannot_run(
        "the item {} is in torch_checkpointing's safetensors layout, which is only read; `shardkit "
        "convert --to dcp` can write it",
        quote(series.stem));
  }
}

/// Whether each of `shards` ranks gets back just the shard that it stored.
bool is_split_evenly(const Entry& entry, int shards) {
  if (std::ssize(entry.chunks()) != shards) return false;
  for (size_t i = 0; i < entry.boxes().size(); ++i) {
    if (entry.boxes()[i].size(0) * shards != entry.shape[0]) return false;
  }
  return true;
}

/// For a source that has not been repadded: refuses flat state that cannot be cut without knowing
/// its padding, and warns of flat parameters that may need another.
void check_flat_parameters(const WriteJob& job) {
  const StateDict& source = job.state_dict();
  const std::vector<std::string> padded = keys_where(source, [&](const Entry& entry) {
    return entry.traits().joined_from_ranks && !is_split_evenly(entry, job.layout.flat_shards());
  });
  if (!padded.empty()) {
    throw_cannot_run(
        "the files do not say how much of this flat optimizer state is padding: {}; {}",
        summarize_keys(padded), kFlatParamsHint);
  }
  // Only use_orig_params saves padding, which makes the shards even. With the old padding, a shard
  // is either right or of a length that FSDP refuses.
  const std::vector<std::string> flat = keys_where(source, [](const Entry& entry) {
    return is_flat(entry) && !entry.traits().joined_from_ranks &&
           is_split_evenly(entry, static_cast<int>(entry.chunks().size()));
  });
  if (!flat.empty() && job.layout.world_size != source.world_size()) {
    job.warnings.add(
        make_finding(Code::flat_params,
                     {.message = fmt::format("under use_orig_params these need new padding: {}; {}",
                                             summarize_keys(flat), kFlatParamsHint)}));
  }
}

const FileSet& file_set_of(const WriteJob& job) {
  return dynamic_cast<const FileSet&>(*job.state_dict().origin().extras);
}

/// Throws Error if the entries or the layout do not fit the source's files.
std::shared_ptr<const Rewriter> make_rewriter(const WriteJob& job) {
  const FileSet& set = file_set_of(job);
  refuse_bare_shards(job, set);
  const auto rewriter = std::make_shared<Rewriter>(job, set);
  if (!job.edits.is_repadded) check_flat_parameters(job);
  return rewriter;
}

/// The entry with the chunks that the new ranks store of it.
Entry plan_entry(const Entry& entry, const Rewriter& rewriter, int world_size) {
  Entry planned(static_cast<const EntryInfo&>(entry));
  if (rewriter.is_stored_whole(entry)) {
    // An old rank's per-rank value goes to the new rank of the same number.
    const bool is_per_rank_value = plain_key_of_per_rank_value(entry.stored_key()).has_value();
    planned.add_chunk(whole_box(entry.shape),
                      {.rank = is_per_rank_value ? entry.chunks().at(0).rank % world_size : 0});
    return planned;
  }
  std::set<Shape> offsets;
  for (int rank = 0; rank < world_size; ++rank) {
    const Box box = rewriter.box_on_rank(entry, rank);
    if (volume(box.sizes) > 0 && offsets.insert(box.offsets).second) {
      planned.add_chunk(box, {.rank = rank});
    }
  }
  return planned;
}

}  // namespace

SavePlan plan_rank_boxes(const WriteJob& job) {
  Findings unused;
  KeyActions unused_actions;
  const WriteJob silent{job.source, job.options,    job.layout, job.save_plan,
                        job.edits,  job.side_files, unused,     unused_actions};
  const std::shared_ptr<const Rewriter> rewriter = make_rewriter(silent);
  SavePlan plan{.world_size = job.layout.world_size};
  for (const Entry& entry : job.state_dict().entries()) {
    plan.entries.push_back(plan_entry(entry, *rewriter, plan.world_size));
  }
  return plan;
}

CopyPlan plan_rank_files(const WriteJob& job) {
  const FileSet& set = file_set_of(job);
  const std::shared_ptr<const Rewriter> rewriter = make_rewriter(job);
  const Mesh mesh = rewriter->job_mesh();

  CopyPlan plan;
  FilePlanner files(rewriter, plan, job.source.runtime().memory_bytes);
  for (const FileSeries* series : rewriter->written_series()) {
    const std::vector<std::string> names = names_in_new_job(*series, mesh);
    for (int rank = 0; rank < job.layout.world_size; ++rank) files.add(*series, rank, names[rank]);
  }
  files.finish();
  if (set.naming == FileSet::Naming::torch_checkpointing) {
    plan.append(plan.add_file(kItemIndexFile), item_index_for(job, *rewriter));
  }
  rewriter->report_per_rank_values();
  plan.add_side_files(carry_files(job, set, mesh));
  const std::string assumption = set.devices.describe_assumption(job.layout.world_size);
  if (!assumption.empty()) {
    job.warnings.add(make_finding(Code::per_rank_state, {.message = assumption}));
  }
  return plan;
}

}  // namespace shardkit::rank_files
