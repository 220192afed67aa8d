#include "formats/planning.hpp"

#include "formats/dcp/writer.hpp"
#include "formats/open.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/layout_file.hpp"
#include "lib/layout/rules.hpp"
#include "lib/model/index_check.hpp"
#include "lib/model/rank_keys.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/plan/load_plan.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

int count_layouts(const LayoutOptions& options) {
  return int{options.world_size != 0} + int{!options.layout_file.empty()} +
         int{!options.like.empty()} + int{!options.plan_file.empty()};
}

Layout layout_from_model(const Checkpoint& checkpoint, const std::string& path, bool is_plan,
                         const Runtime& runtime) {
  const Checkpoint model = open_at(path, {}, runtime);
  if (is_plan && model.has_data) {
    throw_cannot_run("{} is a checkpoint, not a plan file; pass it with --like", printable(path));
  }
  // Exit status 1 is about the source, so this is no DamagedError.
  if (const Findings findings = check_structure(model); findings.has_errors()) {
    throw_cannot_run("{} gives no layout: {}", printable(path),
                     DamagedError(findings.listed()).what());
  }
  return layout_like(checkpoint, model, is_plan);
}

bool pytorch_can_load(const Checkpoint& checkpoint) {
  return checkpoint.format == "dcp" && checkpoint.folder.has_file(".metadata") &&
         checkpoint.views.empty();
}

}  // namespace

bool names_a_layout(const LayoutOptions& options) { return count_layouts(options) > 0; }

Layout resolve_layout(const Checkpoint& checkpoint, const LayoutOptions& options,
                      const Runtime& runtime, Findings& warnings) {
  if (count_layouts(options) > 1) {
    throw_cannot_run("give only one of --world-size, --layout, --like and --plan");
  }
  if (options.world_size < 0 || options.world_size > limits::kRanks) {
    throw_cannot_run("the world size must be from 1 to {}", limits::kRanks);
  }
  if (options.world_size > 0) return layout_for_world_size(checkpoint, options, warnings);
  if (options.shard_dim || options.shard_largest_dim)
    throw_cannot_run("--shard-dim needs --world-size");
  if (!options.layout_file.empty()) {
    return apply_layout_file(
        parse_layout_file(options.layout_file, read_text_file(options.layout_file)), checkpoint,
        warnings);
  }
  if (!options.like.empty()) return layout_from_model(checkpoint, options.like, false, runtime);
  if (!options.plan_file.empty()) {
    return layout_from_model(checkpoint, options.plan_file, true, runtime);
  }
  return layout_as_stored(checkpoint);
}

SavePlan plan_for_dcp(const Checkpoint& checkpoint, Layout layout, const LayoutOptions& options,
                      Findings& warnings, const std::function<bool(const Entry&)>& is_foreign) {
  std::vector<std::string> uncut;
  for (size_t i = 0; i < checkpoint.entries.size(); ++i) {
    const Entry& entry = checkpoint.entries[i];
    if (!entry.is_tensor || !(is_quantized(entry.dtype) || is_foreign(entry))) continue;
    layout.holdings[i] = hold_as_stored(entry, layout.world_size);
    uncut.push_back(entry.key);
  }
  if (names_a_layout(options)) {
    warnings.warn_of_keys(
        Code::uncut,
        "quantized tensors and unknown subclasses cannot be cut safely, and keep their chunks",
        uncut);
    warn_of_resume_blockers(checkpoint, layout.world_size, warnings);
  }
  const Balance balance = options.dedup == Dedup::lowest ? Balance::lowest_rank
                          : layout.mesh                  ? Balance::as_pytorch
                                                         : Balance::by_bytes;
  return make_save_plan(checkpoint.entries, layout, balance);
}

LoadCost estimate_load(const Checkpoint& checkpoint, const Layout& layout, const SavePlan& plan) {
  const auto stored_bytes = [&](size_t entry, uint32_t chunk) {
    return checkpoint.stored_bytes(checkpoint.entries[entry].chunks[chunk]);
  };
  // Neighbouring chunks are mostly of one size, and so have records of one length.
  std::pair<size_t, Shape> latest;
  std::optional<int64_t> latest_bytes;
  const auto planned_bytes = [&](size_t entry, uint32_t chunk) {
    const Entry& planned = plan.entries[entry];
    if (!planned.is_tensor) return stored_bytes(entry, 0);
    const Dims sizes = planned.boxes[chunk].sizes();
    if (!latest_bytes || latest.first != entry || !same_dims(latest.second, sizes)) {
      latest = {entry, Shape(sizes.begin(), sizes.end())};
      latest_bytes = dcp::record_bytes(planned.dtype, sizes);
    }
    return *latest_bytes;
  };
  LoadCost cost{.after = bytes_to_load(plan.entries, layout, planned_bytes)};
  if (!pytorch_can_load(checkpoint)) return cost;
  cost.now = bytes_to_load(checkpoint.entries, layout, stored_bytes);
  const auto elements_read = [&](const std::vector<Entry>& entries) {
    return bytes_to_load(entries, layout, [&](size_t entry, uint32_t chunk) {
      return entries[entry].box_bytes(entries[entry].boxes[chunk]);
    });
  };
  cost.gains = elements_read(plan.entries) < elements_read(checkpoint.entries);
  return cost;
}

Plan make_plan(const Checkpoint& checkpoint, const LayoutOptions& options) {
  check_structure(checkpoint).require_no_errors();
  Findings warnings;
  const SavePlan plan = plan_for_dcp(
      checkpoint, resolve_layout(checkpoint, options, Runtime(), warnings), options, warnings);
  Plan result{.ranks = std::vector<std::vector<PlannedItem>>(plan.world_size),
              .warnings = warnings.listed()};
  for (const Entry& entry : plan.entries) {
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      result.ranks[entry.chunks[i].rank].push_back({entry.key, entry.boxes[i].copy()});
    }
  }
  return result;
}

}  // namespace shardkit
