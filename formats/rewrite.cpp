#include "formats/rewrite.hpp"

#include <array>
#include <filesystem>

#include "formats/dcp/writer.hpp"
#include "formats/losses.hpp"
#include "formats/planning.hpp"
#include "formats/rank_files/writer.hpp"
#include "formats/safetensors/writer.hpp"
#include "formats/target.hpp"
#include "formats/torch_save/writer.hpp"
#include "lib/check/replicas.hpp"
#include "lib/copy/compress.hpp"
#include "lib/copy/engine.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/staging.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/layout/unflatten.hpp"
#include "lib/model/index_check.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit {
namespace {

bool has_ranks(TargetFormat format) {
  return format == TargetFormat::dcp || format == TargetFormat::rank_files;
}

void require_sensible(const Checkpoint& source, const RewriteOptions& options,
                      const Runtime& runtime) {
  if (!has_ranks(options.format) && names_a_layout(options.layout)) {
    throw_cannot_run("{} holds whole tensors, so a layout does not apply",
                     to_string(options.format));
  }
  if (options.dtype && !is_castable(*options.dtype)) {
    throw_cannot_run("nothing can be cast to {}", dtype_name(*options.dtype));
  }
  if (options.zstd_level) {
    if (options.format != TargetFormat::dcp) throw_cannot_run("only DCP can be compressed");
    if (runtime.team->size() > 1) {
      throw_cannot_run(
          "--compress does not work under MPI, since compressed records have no planned offsets");
    }
    static_cast<void>(compression_threads(*options.zstd_level, runtime));
  }
  const LayoutOptions& layout = options.layout;
  if (options.format == TargetFormat::rank_files &&
      (layout.shard_dim || layout.shard_largest_dim || !layout.like.empty() ||
       !layout.plan_file.empty())) {
    throw_cannot_run(
        "rank files keep the placements of the job that saved them, so they take only --world-size "
        "or --layout; `shardkit convert --to dcp` takes any layout");
  }
  check_index(source).require_no_errors();
  if (source.entries.empty()) {
    throw_cannot_run("there is nothing to write: {} has no keys, or none was selected",
                     printable(source.path));
  }
}

/// Whether every rank of a job of `world_size` gets back just the piece that it stored.
bool is_split_evenly(const Entry& entry, int world_size) {
  bool even = std::ssize(entry.chunks) == world_size;
  for (size_t i = 0; even && i < entry.boxes.size(); ++i) {
    even = entry.boxes[i].size(0) * world_size == entry.shape[0];
  }
  return even;
}

class Rewrite {
 public:
  Rewrite(const Checkpoint& source, std::string shown, const RewriteOptions& options,
          Runtime runtime)
      : checkpoint_(&source),
        options_(options),
        runtime_(std::move(runtime)),
        shown_(std::move(shown)),
        target_(resolve_target(shown_)) {}

  RewriteReport run() {
    require_sensible(*checkpoint_, options_, runtime_);
    require_apart(*checkpoint_, target_, shown_);
    settle_layout();
    if (!options_.dry_run) start_staging();

    Source source(*checkpoint_, runtime_);
    const std::vector<TensorHeader> headers = peek_first_headers(source);
    const WriteJob job{source, headers, options_.dtype, warnings_};
    const CopyPlan plan = make_copy_plan(job);
    warn_of_planned_losses(job);
    if (options_.format == TargetFormat::dcp || options_.format == TargetFormat::hugging_face) {
      warn_of_other_weights(job);
    }
    if (runtime_.team->leads()) {
      static_cast<void>(must_replace(target_, shown_, plan.files, options_.force));
    }
    pass_on_warnings();
    RewriteReport report = describe(plan);
    if (options_.dry_run) return report;

    compare_replicas(source, Severity::error).require_no_errors();
    const CopyOutcome outcome =
        run_copy_plan(source, plan, headers, Staging::output_for(target_), shown_);
    if (!runtime_.team->leads()) return report;
    warn_of_cast_losses(plan, outcome.losses, warnings_);
    if (auto warning = source.no_checksum_warning("so that data was copied unchecked");
        warning && plan.frame) {
      warnings_.add(std::move(*warning));
    }
    pass_on_warnings();
    runtime_.check_cancelled();
    // Asked again, since the target may have changed during a long copy.
    staging_->commit(must_replace(target_, shown_, plan.files, options_.force));
    report.written_bytes = outcome.written_bytes;
    return report;
  }

 private:
  void start_staging() {
    runtime_.scratch_folder = Staging::folder_for(target_);
    if (runtime_.team->leads()) {
      staging_.emplace(*runtime_.posix, target_);
      if (const std::string backup = Staging::backup_for(target_);
          std::filesystem::exists(backup)) {
        warnings_.add(make_finding(
            Code::backup,
            {.message = fmt::format(
                 "a run that died left an earlier output at {}; remove it if it is not needed",
                 printable(backup))}));
      }
    }
    runtime_.team->broadcast("staged");
  }

  void settle_layout() {
    if (!options_.repad_with.empty()) {
      Findings ignored;
      const int world_size =
          resolve_layout(*checkpoint_, options_.layout, runtime_, ignored).world_size;
      repadded_ = *checkpoint_;
      repad(*repadded_, parse_flat_params(options_.repad_with, read_text_file(options_.repad_with)),
            world_size);
      checkpoint_ = &*repadded_;
      check_index(*checkpoint_).require_no_errors();
    }
    // Rank files are cut by their own placements, so what the layout would cut is of no concern.
    Findings of_unused_boxes;
    const bool uses_boxes =
        options_.format == TargetFormat::dcp || !options_.layout.layout_file.empty();
    layout_ = resolve_layout(*checkpoint_, options_.layout, runtime_,
                             uses_boxes ? warnings_ : of_unused_boxes);
    if (!repadded_) mind_flat_parameters();
  }

  void mind_flat_parameters() {
    const std::vector<std::string> flat = keys_where(*checkpoint_, is_flat);
    if (options_.format != TargetFormat::rank_files) {
      if (flat.empty()) return;
      return warnings_.add(make_finding(
          Code::flat_params,
          {.message =
               fmt::format("these stay flat, without their parameters' names and shapes: {}; {}",
                           summarize_keys(flat), kFlatParamsHint)}));
    }
    const std::vector<std::string> padded = keys_where(*checkpoint_, [&](const Entry& entry) {
      return entry.joined_from_ranks && !is_split_evenly(entry, layout_.world_size);
    });
    if (!padded.empty()) {
      throw_cannot_run(
          "the files do not say how much of this flat optimizer state is padding: {}; {}",
          summarize_keys(padded), kFlatParamsHint);
    }
    if (!flat.empty() && layout_.world_size != checkpoint_->world_size) {
      warnings_.add(make_finding(
          Code::flat_params,
          {.message = fmt::format("under use_orig_params these need new padding: {}; {}",
                                  summarize_keys(flat), kFlatParamsHint)}));
    }
  }

  CopyPlan make_copy_plan(const WriteJob& job) {
    switch (options_.format) {
      case TargetFormat::rank_files: return rank_files::plan_rank_files(job, layout_);
      case TargetFormat::safetensors: return safetensors::plan_file(job);
      case TargetFormat::hugging_face:
        return safetensors::plan_hugging_face(job, options_.max_shard_bytes);
      case TargetFormat::torch: return torch_save::plan_torch_file(job);
      case TargetFormat::dcp: break;
    }
    save_plan_ = plan_for_dcp(*checkpoint_, layout_, options_.layout, warnings_,
                              [&](const Entry& entry) { return job.is_foreign(entry); });
    return dcp::plan_checkpoint(job, save_plan_, options_.zstd_level);
  }

  [[nodiscard]] RewriteReport describe(const CopyPlan& plan) const {
    RewriteReport report{.files = plan.files};
    if (has_ranks(options_.format)) report.world_size = layout_.world_size;
    const bool keeps_objects = options_.format != TargetFormat::safetensors &&
                               options_.format != TargetFormat::hugging_face;
    for (const Entry& entry : checkpoint_->entries) {
      report.tensors += entry.is_tensor ? 1 : 0;
      report.objects += !entry.is_tensor && keeps_objects ? 1 : 0;
    }
    return report;
  }

  void pass_on_warnings() {
    for (const Finding& warning : warnings_.listed()) options_.warn(warning);
    warnings_ = {};
  }

  const Checkpoint* checkpoint_;
  const RewriteOptions& options_;
  Runtime runtime_;
  std::string shown_;
  std::string target_;
  Findings warnings_;
  std::optional<Checkpoint> repadded_;
  Layout layout_;
  SavePlan save_plan_;
  std::optional<Staging> staging_;
};

}  // namespace

TargetFormat reshard_format(const Checkpoint& source) {
  return source.format == "rank-files" ? TargetFormat::rank_files : TargetFormat::dcp;
}

std::string_view to_string(TargetFormat format) {
  constexpr std::array<std::string_view, 5> kNames = {"dcp", "rank-files", "safetensors", "hf",
                                                      "torch"};
  return kNames.at(static_cast<size_t>(format));
}

RewriteReport rewrite(const Checkpoint& source, const std::string& target,
                      const RewriteOptions& options, const Runtime& runtime) {
  try {
    return Rewrite(source, target, options, runtime).run();
  } catch (const DamagedError&) {
    // A source that is being written looks damaged, and is not.
    source.folder.store().require_unchanged();
    throw;
  } catch (const std::filesystem::filesystem_error& error) {
    throw_cannot_run("cannot look at {}: {}", printable(error.path1().string()),
                     error.code().message());
  }
}

ReshardReport reshard(const Checkpoint& source, const std::string& target,
                      const ReshardOptions& options, const Resources& resources) {
  ReshardReport report{.warnings = opening_warnings(source)};
  report.written_bytes =
      rewrite(source, target,
              {.format = reshard_format(source),
               .layout = options.layout,
               .zstd_level = options.zstd_level,
               .force = options.force,
               .warn = [&](const Finding& warning) { report.warnings.push_back(warning); }},
              Runtime{resources})
          .written_bytes;
  return report;
}

}  // namespace shardkit
