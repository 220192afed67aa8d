#include "shardkit/plan_report.hpp"

#include "lib/base/limits.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/file.hpp"
#include "lib/jobs/planning.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/layout/load_plan.hpp"
#include "lib/layout/sharding.hpp"

namespace shardkit {
namespace {

void require_rank_in_world(std::optional<int> rank, int world_size) {
  if (rank && (*rank < 0 || *rank >= world_size)) {
    throw_cannot_run("there is no rank {} in a world of {}", *rank, world_size);
  }
}

/// The lengths of the records that resharding would write.
class PlannedRecordBytes {
 public:
  PlannedRecordBytes(const StateDict& source, const SavePlan& plan)
      : source_(source), plan_(plan) {}

  int64_t operator()(size_t entry, uint32_t chunk) {
    const Entry& planned = plan_.entries[entry];
    if (!planned.is_tensor) return source_.stored_bytes(source_.entries()[entry].chunks()[0]);
    // Neighbouring chunks are mostly of one size, so the latest answer is kept.
    const Dims sizes = planned.boxes()[chunk].sizes();
    if (latest_entry_ != entry || !same_dims(latest_sizes_, sizes)) {
      latest_entry_ = entry;
      latest_sizes_.assign(sizes.begin(), sizes.end());
      latest_bytes_ = registry().default_target().chunk_bytes(planned.dtype, sizes);
    }
    return latest_bytes_;
  }

 private:
  const StateDict& source_;
  const SavePlan& plan_;
  std::optional<size_t> latest_entry_;
  Shape latest_sizes_;
  int64_t latest_bytes_ = 0;
};

void estimate_load(const StateDict& source, const Layout& layout, const SavePlan& plan,
                   const KeyRanks& key_ranks, PlanReport& report) {
  report.load_bytes_after =
      bytes_to_load(plan.entries, layout, key_ranks, PlannedRecordBytes(source, plan));
  // PyTorch knows nothing of the views that unflattening makes.
  if (!source.origin().loads_in_any_layout || source.has_views()) return;

  report.load_bytes_now =
      bytes_to_load(source.entries(), layout, key_ranks, [&](size_t entry, uint32_t chunk) {
        return source.stored_bytes(source.entries()[entry].chunks()[chunk]);
      });
  const auto element_bytes_read = [&](std::span<const Entry> entries) {
    return bytes_to_load(entries, layout, key_ranks, [&](size_t entry, uint32_t chunk) {
      return entries[entry].box_bytes(entries[entry].boxes()[chunk]);
    });
  };
  report.gains = element_bytes_read(plan.entries) < element_bytes_read(source.entries());
}

std::optional<int64_t> tensor_bytes_in(const Entry& entry, BoxView box) {
  return entry.is_tensor ? std::optional(entry.box_bytes(box)) : std::nullopt;
}

std::vector<PlannedWrite> writes_of_rank(const SavePlan& plan, int rank) {
  std::vector<PlannedWrite> writes;
  for (const Entry& entry : plan.entries) {
    for_each_copy(entry, [&](ChunkRef chunk) {
      if (chunk.chunk().rank == rank) {
        writes.push_back({entry.key, chunk.box().copy(), tensor_bytes_in(entry, chunk.box())});
      }
    });
  }
  return writes;
}

std::vector<PlannedRead> reads_of_rank(const StateDict& source, const Layout& layout,
                                       const KeyRanks& key_ranks, int rank) {
  const std::vector<Entry> held = entries_held_by(source.entries(), layout, key_ranks, rank);
  const LoadPlan plan = make_load_plan(source, held, /*allow_partial=*/false);
  std::vector<PlannedRead> reads;
  for (const EntryReads& of_entry : plan.entries) {
    for (const ReadItem& read : of_entry.reads) {
      const ChunkRef stored{of_entry.stored, read.stored};
      reads.push_back({.key = stored.entry->key,
                       .box = read.region,
                       .bytes = tensor_bytes_in(*stored.entry, read.region),
                       .chunk = stored.box().copy(),
                       .from_rank = stored.chunk().rank});
    }
  }
  return reads;
}

StateDict as_checkpoint(SavePlan plan, const Origin& source) {
  StateDictBuilder builder({.path = "the plan of " + source.path,
                            .folder = source.folder,
                            .format = "plan",
                            .likely_writer = "shardkit",
                            .world_size = plan.world_size,
                            .has_data = false});
  builder.reserve_entries(plan.entries.size());
  for (Entry& entry : plan.entries) builder.add_entry(std::move(entry));
  return std::move(builder).finish();
}

FlatRankShard flat_shard_of_rank(const FlatUnit& unit, int world_size, int rank) {
  const FlatShard shard = shard_of(unit, world_size, rank);
  FlatRankShard listed{.rank = rank, .padding = shard.padding};
  for (const FlatShard::Part& part : shard.parts) {
    const FlatParam& param = unit.params[part.param];
    listed.pieces.push_back({.name = param.name,
                             .shape = param.shape,
                             .strides = param.strides(),
                             .begin = part.elements.begin,
                             .end = part.elements.begin + part.elements.size,
                             .offset_in_shard = part.offset_in_shard});
  }
  return listed;
}

}  // namespace

PlanReport report_plan(const StateDict& state_dict, const LayoutOptions& options,
                       std::optional<int> rank, const Resources& resources) {
  check_structure(state_dict, resources).require_no_errors();
  Findings warnings;
  const Layout layout = resolve_layout(state_dict, options, Runtime{resources}, warnings);
  require_rank_in_world(rank, layout.world_size);
  SavePlan plan = plan_save(state_dict, layout, options, warnings);

  PlanReport report{.ranks = loads_by_rank(plan.entries, plan.world_size),
                    .warnings = warnings.listed()};
  const KeyRanks key_ranks = ranks_in_keys(state_dict.entries());
  estimate_load(state_dict, layout, plan, key_ranks, report);
  if (rank) {
    report.writes = writes_of_rank(plan, *rank);
    report.reads = reads_of_rank(state_dict, layout, key_ranks, *rank);
  }
  report.plan = std::make_shared<StateDict>(as_checkpoint(std::move(plan), state_dict.origin()));
  return report;
}

std::vector<FlatUnitShards> plan_flat_shards(const std::string& flat_params_file, int world_size,
                                             std::optional<int> rank) {
  if (world_size < 1 || world_size > limits::kRanks) {
    throw_cannot_run("the world size must be from 1 to {}", limits::kRanks);
  }
  require_rank_in_world(rank, world_size);
  std::vector<FlatUnitShards> units;
  for (const FlatUnit& unit :
       parse_flat_params(flat_params_file, read_text_file(flat_params_file))) {
    FlatUnitShards listed{.name = unit.name,
                          .elements = unit.elements(world_size),
                          .padded_elements = unit.padded(world_size)};
    for (int one = rank.value_or(0); one <= rank.value_or(world_size - 1); ++one) {
      listed.shards.push_back(flat_shard_of_rank(unit, world_size, one));
    }
    units.push_back(std::move(listed));
  }
  return units;
}

}  // namespace shardkit
