#include "lib/write/layout_choice.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/matching.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/layout.hpp"
#include "lib/layout/layout_file.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

int count_layouts(const LayoutOptions& options) {
  return int{options.world_size != 0} + int{!options.layout_file.empty()} +
         int{!options.like.empty()} + int{!options.plan_file.empty()} + int{!options.mesh.empty()};
}

Mesh mesh_of(std::span<const MeshAxis> axes) {
  if (axes.size() > limits::kDims) throw_cannot_run("--mesh has more than {} axes", limits::kDims);
  Mesh mesh;
  for (const MeshAxis& axis : axes) {
    if (axis.name.empty() || std::ranges::count(mesh.names, axis.name) > 0) {
      throw_cannot_run("each axis of --mesh needs a name of its own, unlike {}", quote(axis.name));
    }
    if (axis.size < 1 || volume(mesh.sizes) * axis.size > limits::kRanks) {
      throw_cannot_run("--mesh must have from 1 to {} ranks", limits::kRanks);
    }
    mesh.names.push_back(axis.name);
    mesh.sizes.push_back(axis.size);
  }
  return mesh;
}

/// The mesh of --mesh or --layout, if either is given.
std::optional<Mesh> mesh_in(const LayoutOptions& options, const LayoutFile* layout_file) {
  if (!options.mesh.empty()) return mesh_of(options.mesh);
  return layout_file != nullptr ? std::optional(layout_file->mesh) : std::nullopt;
}

/// For a format whose files record no mesh. One that takes any layout loads under any mesh.
int world_size_for_mesh(std::span<const MeshAxis> axes, const Format& format) {
  const FormatTraits traits = format.traits();
  const auto is_split = [](const MeshAxis& axis) { return axis.size > 1; };
  if (traits.is_locked_to_ranks && std::ranges::count_if(axes, is_split) > 1) {
    throw_cannot_run("{} has only one axis, so --mesh may have only one of more than one rank",
                     traits.title);
  }
  return mesh_of(axes).world_size();
}

Balance balance_for(const Layout& layout, const LayoutOptions& options) {
  if (options.dedup == Dedup::lowest) return Balance::lowest_rank;
  return layout.mesh ? Balance::as_pytorch : Balance::by_bytes;
}

/// Whether two entries have the same boxes on the same ranks, in whatever order.
bool have_same_chunks(const Entry& a, const Entry& b) {
  const auto chunks_of = [](const Entry& entry) {
    std::vector<std::tuple<int, Shape, Shape>> chunks;
    for (size_t i = 0; i < entry.chunks().size(); ++i) {
      Box box = entry.boxes()[i].copy();
      if (entry.boxes()[i].empty()) continue;
      chunks.emplace_back(entry.chunks()[i].rank, std::move(box.offsets), std::move(box.sizes));
    }
    std::ranges::sort(chunks);
    return chunks;
  };
  return chunks_of(a) == chunks_of(b);
}

}  // namespace

bool names_a_layout(const LayoutOptions& options) { return count_layouts(options) > 0; }

LayoutChoice::LayoutChoice(const LayoutOptions& options, const Inventory& source,
                           const Runtime& runtime)
    : options_(options), runtime_(runtime) {
  if (count_layouts(options) > 1) {
    throw_cannot_run("give only one of --world-size, --mesh, --layout, --like and --plan");
  }
  if (options.world_size < 0 || options.world_size > limits::kRanks) {
    throw_cannot_run("the world size must be from 1 to {}", limits::kRanks);
  }
  if (options.world_size == 0 && (options.shard_dim || options.shard_largest_dim)) {
    throw_cannot_run("--shard-dim needs --world-size");
  }
  if (!options.layout_file.empty()) {
    layout_text_ = read_text_file(options.layout_file);
    layout_file_ =
        std::make_shared<LayoutFile>(parse_layout_file(options.layout_file, layout_text_));
  }
  if (options.like.empty() && options.plan_file.empty()) return;
  like_ = open_checkpoint(options.like + options.plan_file, {}, runtime);
  if (!options.plan_file.empty() && !like_->inventory().is_plan()) {
    throw_cannot_run("{} is a checkpoint, not a plan file; pass it with --like",
                     printable(options.plan_file));
  }
  for (const PartPair& pair : match_parts(source, like_->inventory()).pairs) {
    counterparts_[pair.a] = pair.b;
  }
}

std::shared_ptr<const StateDict> LayoutChoice::read_pattern(const Part& part) const {
  std::shared_ptr<const StateDict> pattern = like_->readable_view(part).shown;
  // Exit status 1 is about the source, so damage in the pattern is thrown as a plain Error.
  if (const Findings findings = check_structure(*pattern, runtime_); findings.has_errors()) {
    throw_cannot_run("{} gives no layout: {}", printable(options_.like + options_.plan_file),
                     DamagedError(findings.listed()).what());
  }
  return pattern;
}

std::optional<int> LayoutChoice::world_size() const {
  if (const auto mesh = mesh_in(options_, layout_file_.get())) return mesh->world_size();
  if (!like_) return options_.world_size > 0 ? std::optional(options_.world_size) : std::nullopt;
  return like_->inventory().world_size().value_or(1);
}

PartLayout LayoutChoice::of_part(const Part& part, const Format& format,
                                 bool stands_for_all) const {
  PartLayout layout{options_, layout_text_, layout_file_};
  const WriteTraits writes = format.traits().writes.value();
  if (!options_.mesh.empty() && !writes.takes_mesh) {
    layout.options.world_size = world_size_for_mesh(std::exchange(layout.options.mesh, {}), format);
  }
  if (!like_) return layout;

  layout.is_planned = !options_.plan_file.empty();
  if (const auto found = counterparts_.find(&part); found != counterparts_.end()) {
    layout.pattern = read_pattern(*found->second);
  } else if (stands_for_all) {
    layout.pattern = read_pattern(like_->weights());
  } else if (like_->inventory().parts.size() > 1) {
    throw_cannot_run("{} has no part like {}", printable(step_path(*like_)), quote(part.name));
  }
  if (layout.pattern && writes.sharding != Sharding::as_saved) return layout;

  // A part that one checkpoint does not cover gets its number of ranks.
  layout.options = {.world_size = layout.pattern ? ranks_of(*layout.pattern) : world_size().value(),
                    .dedup = options_.dedup};
  if (!layout.pattern || !writes.takes_mesh) return layout;
  const Origin& origin = layout.pattern->origin();
  if (!origin.layout_text.empty()) {
    layout.options = {.layout_file = origin.path};
    layout.layout_text = origin.layout_text;
    layout.layout_file =
        std::make_shared<LayoutFile>(parse_layout_file(origin.path, origin.layout_text));
  } else if (!origin.mesh.empty()) {
    layout.options = {.mesh = origin.mesh};
  }
  return layout;
}

int PartLayout::flat_shards(const Format& format, int old_world_size) const {
  if (const std::optional<Mesh> mesh = mesh_in(options, layout_file.get())) {
    const Layout layout{.world_size = mesh->world_size(), .mesh = mesh};
    return format.traits().writes.value().takes_mesh ? layout.flat_shards() : layout.world_size;
  }
  if (options.world_size > 0) return options.world_size;
  return pattern ? ranks_of(*pattern) : old_world_size;
}

Layout PartLayout::lay_out(const StateDict& state_dict, Findings& warnings) const {
  std::optional<Layout> as_pattern;
  if (pattern) as_pattern = layout_like(state_dict, *pattern, /*exact=*/is_planned);
  if (options.world_size > 0) return layout_for_world_size(state_dict, options, warnings);
  if (layout_file) return apply_layout_file(*layout_file, state_dict, warnings);
  if (options.mesh.empty()) {
    return as_pattern ? std::move(*as_pattern) : layout_as_stored(state_dict);
  }
  // The placements are those of the source's own files, which only its writer knows.
  const Mesh mesh = mesh_of(options.mesh);
  Layout layout{.world_size = mesh.world_size(), .mesh = mesh};
  for (const Entry& entry : state_dict.entries()) layout.holdings.push_back(hold_everywhere(entry));
  return layout;
}

void PartLayout::require_boxes_of_pattern(const SavePlan& boxes, const Format& format) const {
  // A checkpoint in another format can tell only the number of ranks.
  if (!pattern || (!is_planned && pattern->origin().format != format.traits().name)) return;
  for (const Entry& entry : boxes.entries) {
    if (!entry.is_tensor || have_same_chunks(entry, pattern->entry(entry.key))) continue;
    throw_cannot_run(
        "{} cannot be cut as {} has it, in {}; give the ranks with --world-size or --mesh, or use "
        "`shardkit convert --to {}`",
        quote(entry.key), printable(pattern->path()), format.traits().title,
        registry().default_target().traits().name);
  }
}

SavePlan plan_save(const StateDict& state_dict, const Layout& layout, const LayoutOptions& options,
                   Findings& warnings, const std::function<bool(const Entry&)>& is_foreign) {
  std::vector<std::string> uncut;
  std::optional<Layout> with_uncut;
  for (size_t i = 0; i < state_dict.entries().size(); ++i) {
    const Entry& entry = state_dict.entries()[i];
    if (!entry.is_tensor || !(is_quantized(entry.dtype) || is_foreign(entry))) continue;
    if (!with_uncut) with_uncut = layout;
    with_uncut->holdings[i] = hold_as_stored(entry, layout.world_size);
    uncut.push_back(entry.key);
  }
  if (names_a_layout(options)) {
    warnings.warn_of_keys(
        Code::uncut,
        "quantized tensors and unknown subclasses cannot be cut safely, and keep their chunks",
        uncut);
  }
  return make_save_plan(state_dict.entries(), with_uncut ? *with_uncut : layout,
                        balance_for(layout, options));
}

}  // namespace shardkit
