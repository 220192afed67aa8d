#include "formats/rank_files/writer.hpp"

#include "formats/rank_files/carried_files.hpp"
#include "formats/rank_files/item_index.hpp"
#include "formats/rank_files/item_index_writer.hpp"
#include "formats/rank_files/remade_bytes.hpp"
#include "formats/rank_files/rewriter.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit::rank_files {
namespace {

/// Each rank's pickle lists every rank, so together they grow with the square of the ranks. Those
/// past a bound are let go once their size is known, and are made again when they are written.
class FilePlanner {
 public:
  FilePlanner(std::shared_ptr<const Rewriter> rewriter, CopyPlan& plan)
      : rewriter_(std::move(rewriter)), plan_(plan), archives_(plan) {}

  void add(const Family& family, int rank, const std::string& name) {
    constexpr int64_t kMostKeptBytes = 16 * kMiB;
    const size_t first = plan_.attachments.size();
    rewriter_->add_file(archives_, family, rank, name);
    // A file starts with its pickle.
    std::shared_ptr<const Readable>& start = plan_.attachments.at(first).content;
    kept_bytes_ += start->size();
    if (kept_bytes_ <= kMostKeptBytes) return;
    start =
        std::make_shared<RemadeBytes>(start->size(), [rewriter = rewriter_, &family, rank, name] {
          CopyPlan scratch;
          torch_save::ArchiveSet archives(scratch);
          rewriter->add_file(archives, family, rank, name);
          return scratch.attachments.at(0).content;
        });
  }

  void finish() { archives_.finish(); }

 private:
  std::shared_ptr<const Rewriter> rewriter_;
  CopyPlan& plan_;
  torch_save::ArchiveSet archives_;
  int64_t kept_bytes_ = 0;
};

void refuse_bare_shards(const WriteJob& job, const FileSet& set) {
  for (const Family& family : set.families) {
    if (family.content != Family::Content::bare_shards) continue;
    const auto is_its_own = [&](const Entry& entry) {
      return entry.stored_key().starts_with(family.stem + ".");
    };
    if (keys_where(job.state_dict(), is_its_own).empty()) continue;
    throw_cannot_run(
        "the item {} is in torch_checkpointing's safetensors layout, which is only read; `shardkit "
        "convert --to dcp` can write it",
        quote(family.stem));
  }
}

/// Whether each of `shards` ranks gets back just the piece that it stored.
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
  const std::vector<std::string> flat = keys_where(source, [](const Entry& entry) {
    return is_flat(entry) && !entry.traits().joined_from_ranks;
  });
  if (!flat.empty() && job.layout.world_size != source.world_size()) {
    job.warnings.add(
        make_finding(Code::flat_params,
                     {.message = fmt::format("under use_orig_params these need new padding: {}; {}",
                                             summarize_keys(flat), kFlatParamsHint)}));
  }
}

}  // namespace

CopyPlan plan_rank_files(const WriteJob& job) {
  const auto& set = dynamic_cast<const FileSet&>(*job.state_dict().origin().extras);
  refuse_bare_shards(job, set);
  const auto rewriter = std::make_shared<Rewriter>(job, set);
  if (job.options.repad_file.empty()) check_flat_parameters(job);
  const Mesh mesh = rewriter->job_mesh();

  CopyPlan plan;
  FilePlanner files(rewriter, plan);
  for (const Family* family : rewriter->families()) {
    const std::vector<std::string> names = names_in_new_job(*family, mesh);
    for (int rank = 0; rank < job.layout.world_size; ++rank) files.add(*family, rank, names[rank]);
  }
  files.finish();
  if (set.naming == FileSet::Naming::torch_checkpointing) {
    plan.append(plan.add_file(kItemIndexFile), item_index_for(job, *rewriter));
  }
  plan.add_side_files(carry_files(job, set, mesh));
  if (const std::string doubt = set.devices.doubt(job.layout.world_size); !doubt.empty()) {
    job.warnings.add(make_finding(Code::per_rank_state, {.message = doubt}));
  }
  return plan;
}

}  // namespace shardkit::rank_files
