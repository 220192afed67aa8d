#include "lib/jobs/planning.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/file.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/layout/layout_file.hpp"
#include "lib/layout/rules.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

int count_layouts(const LayoutOptions& options) {
  return int{options.world_size != 0} + int{!options.layout_file.empty()} +
         int{!options.like.empty()} + int{!options.plan_file.empty()} + int{!options.mesh.empty()};
}

/// Exit status 1 is about the source, so damage in the model is thrown as a plain Error.
void require_sound_model(const StateDict& model, const std::string& path,
                         const Resources& resources) {
  const Findings findings = check_structure(model, resources);
  if (findings.has_errors()) {
    throw_cannot_run("{} gives no layout: {}", printable(path),
                     DamagedError(findings.listed()).what());
  }
}

/// A job that loads the model's keys would fail on these.
void warn_of_keys_only_in(const StateDict& model, const StateDict& state_dict, Findings& warnings) {
  const std::vector<std::string> lacking =
      keys_where(model, [&](const Entry& entry) { return state_dict.find(entry.key) == nullptr; });
  warnings.warn_of_keys(
      Code::lacks_keys,
      fmt::format("the output will lack these keys of {}", printable(model.path())), lacking);
}

[[noreturn]] void throw_mesh_does_not_apply() {
  throw_cannot_run(
      "--mesh applies only where rank files are written anew; give --world-size, or a mesh with "
      "its placements in a --layout file");
}

/// The placements are those of the source's own files, which only its writer knows.
Layout layout_for_mesh(const StateDict& state_dict, std::span<const MeshAxis> axes) {
  const Format* format = registry().find(state_dict.origin().format);
  if (format == nullptr || !format->traits().writes.value_or(WriteTraits()).takes_mesh) {
    throw_mesh_does_not_apply();
  }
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
  Layout layout{.world_size = mesh.world_size(), .mesh = mesh};
  for (const Entry& entry : state_dict.entries()) layout.holdings.push_back(hold_everywhere(entry));
  return layout;
}

Balance balance_for(const Layout& layout, const LayoutOptions& options) {
  if (options.dedup == Dedup::lowest) return Balance::lowest_rank;
  return layout.mesh ? Balance::as_pytorch : Balance::by_bytes;
}

}  // namespace

bool names_a_layout(const LayoutOptions& options) { return count_layouts(options) > 0; }

Layout resolve_layout(const StateDict& state_dict, const LayoutOptions& options,
                      const Runtime& runtime, Findings& warnings) {
  if (count_layouts(options) > 1) {
    throw_cannot_run("give only one of --world-size, --mesh, --layout, --like and --plan");
  }
  if (options.world_size < 0 || options.world_size > limits::kRanks) {
    throw_cannot_run("the world size must be from 1 to {}", limits::kRanks);
  }
  if (options.world_size > 0) return layout_for_world_size(state_dict, options, warnings);
  if (options.shard_dim || options.shard_largest_dim) {
    throw_cannot_run("--shard-dim needs --world-size");
  }
  if (!options.mesh.empty()) return layout_for_mesh(state_dict, options.mesh);
  if (!options.layout_file.empty()) {
    return apply_layout_file(
        parse_layout_file(options.layout_file, read_text_file(options.layout_file)), state_dict,
        warnings);
  }
  if (!options.like.empty()) {
    const StateDict model = open_at(options.like, {}, runtime);
    require_sound_model(model, options.like, runtime);
    Layout layout = layout_like(state_dict, model, /*exact=*/false);
    warn_of_keys_only_in(model, state_dict, warnings);
    return layout;
  }
  if (!options.plan_file.empty()) {
    const StateDict plan = open_at(options.plan_file, {}, runtime);
    if (plan.has_data()) {
      throw_cannot_run("{} is a checkpoint, not a plan file; pass it with --like",
                       printable(options.plan_file));
    }
    require_sound_model(plan, options.plan_file, runtime);
    return layout_like(state_dict, plan, /*exact=*/true);
  }
  return layout_as_stored(state_dict);
}

SavePlan plan_save(const StateDict& state_dict, const Layout& layout, const LayoutOptions& options,
                   Findings& warnings, const std::function<bool(const Entry&)>& is_foreign) {
  if (!options.mesh.empty()) throw_mesh_does_not_apply();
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
    warn_of_resume_blockers(state_dict, layout.world_size, warnings);
  }
  return make_save_plan(state_dict.entries(), with_uncut ? *with_uncut : layout,
                        balance_for(layout, options));
}

Plan make_plan(const StateDict& state_dict, const LayoutOptions& options) {
  check_structure(state_dict, Resources()).require_no_errors();
  Findings warnings;
  const SavePlan plan = plan_save(
      state_dict, resolve_layout(state_dict, options, Runtime(), warnings), options, warnings);
  Plan result{.ranks = std::vector<std::vector<PlannedItem>>(plan.world_size),
              .warnings = warnings.listed()};
  for (const Entry& entry : plan.entries) {
    for (size_t i = 0; i < entry.chunks().size(); ++i) {
      result.ranks[entry.chunks()[i].rank].push_back({entry.key, entry.boxes()[i].copy()});
    }
  }
  return result;
}

}  // namespace shardkit
