#include "shardkit/plan.hpp"

#include "lib/base/limits.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/flat_params.hpp"
#include "lib/layout/layout.hpp"
#include "lib/write/losses.hpp"
#include "lib/write/write_plan.hpp"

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
  PlannedRecordBytes(const StateDict& source, const SavePlan& plan, Cast cast)
      : source_(source), plan_(plan), cast_(cast) {}

  int64_t operator()(size_t entry, uint32_t chunk) {
    const Entry& planned = plan_.entries[entry];
    if (!planned.is_tensor) return source_.stored_bytes(source_.entries()[entry].chunks()[0]);
    // Neighbouring chunks are mostly of one size, so the latest answer is kept.
    const Dims sizes = planned.boxes()[chunk].sizes();
    if (latest_entry_ != entry || !same_dims(latest_sizes_, sizes)) {
      latest_entry_ = entry;
      latest_sizes_.assign(sizes.begin(), sizes.end());
      latest_bytes_ =
          registry().default_target().chunk_bytes(cast_.dtype_of(source_.entries()[entry]), sizes);
    }
    return latest_bytes_;
  }

 private:
  const StateDict& source_;
  const SavePlan& plan_;
  Cast cast_;
  std::optional<size_t> latest_entry_;
  Shape latest_sizes_;
  int64_t latest_bytes_ = 0;
};

/// Adds what loading one part would cost, now and afterwards.
void add_load(const PartPlan& part, const SavePlan& boxes, const KeyRanks& key_ranks, Plan& plan) {
  const StateDict& source = part.state_dict();
  const auto element_bytes_read = [&](std::span<const Entry> entries) {
    return bytes_to_load(entries, part.layout, key_ranks, [&](size_t entry, uint32_t chunk) {
      return entries[entry].box_bytes(entries[entry].boxes()[chunk]);
    });
  };
  if (part.sharding() == Sharding::any_layout) {
    plan.load_bytes_after +=
        bytes_to_load(boxes.entries, part.layout, key_ranks,
                      PlannedRecordBytes(source, boxes, cast_of(part.options)));
  }
  // PyTorch knows nothing of the views that unflattening makes.
  if (!plan.load_bytes_now || !source.origin().loads_in_any_layout || source.has_views()) {
    plan.load_bytes_now.reset();
    plan.gains.reset();
    return;
  }
  *plan.load_bytes_now +=
      bytes_to_load(source.entries(), part.layout, key_ranks, [&](size_t entry, uint32_t chunk) {
        return source.stored_bytes(source.entries()[entry].chunks()[chunk]);
      });
  if (element_bytes_read(boxes.entries) < element_bytes_read(source.entries())) plan.gains = true;
}

PlannedItem item_of(const PartPlan& part, const Entry& entry, BoxView box) {
  return {entry.key, box.copy(),
          entry.is_tensor ? std::optional(entry.box_bytes(box)) : std::nullopt,
          part.rewrite.part->name};
}

void add_items(const PartPlan& part, const SavePlan& boxes, std::optional<int> rank, Plan& plan) {
  for (const Entry& entry : boxes.entries) {
    for_each_copy(entry, [&](ChunkRef chunk) {
      const int owner = chunk.chunk().rank;
      if (owner == rank.value_or(owner)) {
        plan.ranks[owner].push_back(item_of(part, entry, chunk.box()));
      }
    });
  }
}

void add_reads(const PartPlan& part, const KeyRanks& key_ranks, int rank, Plan& plan) {
  const StateDict& source = part.state_dict();
  const std::vector<Entry> held = entries_held_by(source.entries(), part.layout, key_ranks, rank);
  for (const EntryReads& of_entry : make_load_plan(source, held, /*allow_partial=*/false).entries) {
    for (const ReadItem& read : of_entry.reads) {
      const ChunkRef stored{of_entry.stored, read.stored};
      plan.reads.push_back(
          {item_of(part, *stored.entry, read.region), stored.box().copy(), stored.chunk().rank});
    }
  }
}

/// The boxes with the dtypes that the cast gives them. Nothing if it changes none.
std::optional<SavePlan> after_cast(const PartPlan& part, const SavePlan& boxes) {
  const Cast cast = cast_of(part.options);
  if (!cast.changes(part.state_dict())) return std::nullopt;
  SavePlan cast_boxes = boxes;
  for (const Entry& entry : part.state_dict().entries()) {
    cast_boxes.entries[part.state_dict().position_of(entry)].dtype = cast.dtype_of(entry);
  }
  return cast_boxes;
}

/// Adds one part to the plan, and returns its boxes.
SavePlan add_part(const WritePlan& write, PartPlan& part, const PlanOptions& options, Plan& plan) {
  SavePlan boxes = plan_boxes(write, part);
  if (part.sharding() == Sharding::as_saved) {
    // Each rank of such a job loads just what it wrote.
    part.layout.holdings.clear();
    for (const Entry& entry : boxes.entries) {
      part.layout.holdings.push_back(hold_as_stored(entry, boxes.world_size));
    }
  }
  plan.ranks.resize(std::max<size_t>(plan.ranks.size(), boxes.world_size));
  plan.loads.resize(plan.ranks.size());
  // A plan file keeps the source's dtypes, since it is held to the source.
  const std::optional<SavePlan> cast_boxes = after_cast(part, boxes);
  const SavePlan& written = cast_boxes ? *cast_boxes : boxes;
  const std::vector<RankLoad> loads = loads_by_rank(written.entries, boxes.world_size);
  for (size_t rank = 0; rank < loads.size(); ++rank) {
    plan.loads[rank].bytes += loads[rank].bytes;
    plan.loads[rank].items += loads[rank].items;
  }
  const KeyRanks key_ranks = ranks_in_keys(part.state_dict().entries());
  add_load(part, boxes, key_ranks, plan);
  if (options.rank || options.lists_all_items) add_items(part, written, options.rank, plan);
  if (options.rank) add_reads(part, key_ranks, *options.rank, plan);
  return boxes;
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

Plan make_plan(const Checkpoint& checkpoint, const PlanOptions& options,
               const Resources& resources) {
  const Runtime runtime{resources};
  // With no layout there is nothing to reshard, and the checkpoint's own boxes are shown.
  Recipe recipe = names_a_layout(options.write.layout)
                      ? reshard_recipe(checkpoint, options.write)
                      : convert_recipe(checkpoint, options.write,
                                       std::string(registry().default_target().traits().name));
  if (!names_a_layout(options.write.layout)) recipe.transforms.flat_units = nullptr;
  WritePlan write = plan_layouts(recipe, runtime);

  Plan plan{.load_bytes_now = 0, .gains = false};
  const auto parts_with_ranks = std::ranges::count_if(
      write.parts, [](const PartPlan& part) { return !part.rewrite.is_in_place; });
  plan.ranks.resize(parts_with_ranks == 0 ? write.world_size.value_or(1) : 0);
  plan.loads.resize(plan.ranks.size());
  auto boxes = std::make_shared<Plan::Boxes>();
  for (PartPlan& part : write.parts) {
    const Part& source = *part.rewrite.part;
    if (part.rewrite.is_in_place) {
      placing_damage(write.step(), source, [&] { plan_bytes(write, part); });
      continue;
    }
    const bool is_as_saved = part.sharding() == Sharding::as_saved;
    const bool is_as_stored = !names_a_layout(part.options.layout);
    boxes->parts.push_back(
        {.name = parts_with_ranks == 1 && write.step().is_found_at(source) ? "" : source.name,
         .boxes = placing_damage(write.step(), source,
                                 [&] { return add_part(write, part, options, plan); }),
         .mesh = is_as_stored ? part.state_dict().origin().mesh : part.options.layout.mesh,
         .layout_text = is_as_saved ? part.asked.layout_text : ""});
  }
  if (parts_with_ranks == 0) {
    boxes->parts.push_back({.boxes = {.world_size = static_cast<int>(plan.ranks.size())}});
  }
  require_rank_in_world(options.rank, static_cast<int>(plan.ranks.size()));
  plan_files(write);
  check_indexes_of_copies(write);
  plan.actions = std::move(write.actions);
  plan.key_actions = list_key_actions(write);
  plan.warnings = take_accepted_warnings(write);
  plan.boxes = std::move(boxes);
  return plan;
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
