#include "lib/write/write_plan.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/copy/compress.hpp"
#include "lib/format/registry.hpp"
#include "lib/format/wrappers.hpp"
#include "lib/inventory/own_files.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/transform/edit_records.hpp"
#include "lib/write/casts.hpp"
#include "lib/write/left_values.hpp"
#include "lib/write/losses.hpp"
#include "lib/write/other_parts.hpp"
#include "lib/write/warnings.hpp"

namespace shardkit {
namespace {

/// The formats whose writers have an ability, each by its name or its title.
std::string formats_that(bool WriteTraits::*ability, std::string_view FormatTraits::*label) {
  std::vector<std::string_view> labels;
  for (const auto& format : registry().formats) {
    const FormatTraits traits = format->traits();
    if (traits.writes && (*traits.writes).*ability) labels.push_back(traits.*label);
  }
  return join(labels, " or ");
}

/// Throws Error if the format cannot follow one of the options.
void check_options(const Format& format, const WriteOptions& options, const Runtime& runtime) {
  const WriteTraits writes = format.traits().writes.value();
  if (options.max_shard_bytes && !writes.limits_file_size) {
    throw_cannot_run("--max-shard-size needs --to {}",
                     formats_that(&WriteTraits::limits_file_size, &FormatTraits::name));
  }
  if (options.max_shard_bytes && *options.max_shard_bytes <= 0) {
    throw_cannot_run("--max-shard-size must be above 0");
  }
  if (writes.sharding == Sharding::whole_tensors && names_a_layout(options.layout)) {
    throw_cannot_run("{} holds whole tensors, so a layout does not apply", format.traits().name);
  }
  if (options.dtype && !is_castable(*options.dtype)) {
    throw_cannot_run("nothing can be cast to {}", dtype_name(*options.dtype));
  }
  if (options.zstd_level) {
    if (!writes.can_compress) {
      throw_cannot_run("only {} can be compressed",
                       formats_that(&WriteTraits::can_compress, &FormatTraits::title));
    }
    // This throws on a bad level or too little memory, which should be known before the work.
    static_cast<void>(compression_threads(*options.zstd_level, runtime));
  }
  format.check_options(options);
}

/// Returns which jobs the optimizer then fits, or nothing if the options cannot apply to the part.
std::string fit_optimizer(const Part& part, const OptimizerOptions& options, PartView& view) {
  std::optional<FittedOptimizer> fitted =
      view.stored ? part.location.format->fit_optimizer(*view.stored, options) : std::nullopt;
  if (!fitted) return "";
  if (fitted->state_dict) view.stored = std::make_shared<StateDict>(std::move(*fitted->state_dict));
  return std::move(fitted->jobs);
}

void require_optimizer_for_options(const WritePlan& plan) {
  const OptimizerOptions& options = plan.recipe.options.optimizer;
  const auto is_fitted = [](const PartPlan& part) { return !part.resumes.empty(); };
  if (!options.any() || std::ranges::any_of(plan.parts, is_fitted)) return;
  throw_cannot_run("{} has no distributed optimizer that {} applies to",
                   printable(plan.step().path), options.flag());
}

/// Adds the part to the plan, unless the key flags leave nothing of it.
void plan_part(WritePlan& plan, const Rewrite& rewrite, const LayoutChoice& layouts,
               UnmatchedInAll& unmatched) {
  const Recipe& recipe = plan.recipe;
  const Part& part = *rewrite.part;
  const Format& format = *rewrite.format;
  WriteOptions options = recipe.options;
  PartLayout asked;
  TransformRequest request = recipe.transforms;
  if (rewrite.is_in_place) {
    request = rewrite.transforms;
    options.zstd_level.reset();
  } else {
    asked = layouts.of_part(part, format,
                            recipe.rewrites.size() == 1 || &part == recipe.source.find_weights());
    if (recipe.keeps_flat) {
      request.repad_for = asked.flat_shards(format, part.world_size.value_or(1));
    }
    const bool takes_new_keys = format.traits().writes.value().sharding == Sharding::any_layout;
    if (takes_new_keys && !asked.is_planned) request.filled_like = asked.pattern;
  }
  options.layout = asked.options;
  check_options(format, options, plan.runtime);
  PartView view = source_of(plan, part);
  std::string resumes = rewrite.is_in_place ? "" : fit_optimizer(part, options.optimizer, view);
  view = apply_transforms(list_transforms(request), std::move(view), plan.runtime);
  if (!view.shown) throw Error(cannot_read(part, view));
  warn_of_opening(view, unmatched, plan.warnings);
  plan.warnings.add(view.losses);
  Findings of_index = check_index(*view.shown, plan.runtime);
  if (of_index.has_errors() && check_structure(*view.shown, plan.runtime).has_errors()) {
    of_index.require_no_errors();
  }
  if (view.shown->entries().empty()) {
    plan.emptied.push_back(&part);
    return;
  }

  // With its config, the output can be exported later without its base.
  if (format.traits().writes.value().sharding == Sharding::any_layout &&
      names_a_model(request.keys) && request.framework.empty()) {
    view.framework_files = registry().models->files_of_model(
        *view.shown, files_around(plan.step(), part), request.cast);
  }

  PartPlan& planned = plan.parts.emplace_back();
  planned.rewrite = rewrite;
  planned.folder = plan.step_folder + rewrite.folder + view.framework_folder;
  planned.view = std::move(view);
  planned.of_index = std::move(of_index);
  planned.asked = std::move(asked);
  planned.options = std::move(options);
  planned.resumes = std::move(resumes);
  if (planned.has_optimizer_state()) {
    planned.view.key_actions.add(FileAction::Kind::rewrite,
                                 "each parameter's state gets a key of its own",
                                 planned.view.stored->origin().replaced_keys);
  }
}

void require_something_to_write(const WritePlan& plan, const UnmatchedInAll& unmatched) {
  const Recipe& recipe = plan.recipe;
  if (recipe.rewrites.empty() && recipe.options.zstd_level) {
    throw_cannot_run("no part of {} has ranks, so none would be compressed; use `shardkit convert`",
                     printable(plan.step().path));
  }
  const auto is_copied = [&](const Part& part) {
    return recipe.copies(part.prefix) && std::ranges::count(plan.emptied, &part) == 0;
  };
  // The files beside an emptied part are worth writing only if a glob has asked for their keys.
  const bool counts_copies = recipe.rewrites.empty() || !recipe.transforms.keys.include.empty();
  if (!plan.parts.empty() || (counts_copies && std::ranges::any_of(plan.step().parts, is_copied))) {
    return;
  }
  Findings causes;
  unmatched.report(causes);
  for (const Finding& cause : causes.listed()) {
    if (recipe.options.on_warning) recipe.options.on_warning(cause);
  }
  throw_cannot_run("there is nothing to write: {} has no keys, or none was selected",
                   printable(plan.step().found_at));
}

/// A job that loads the keys of --like would fail on those that the output lacks.
void warn_of_lacking_keys(PartPlan& part, const OpenOptions& keys) {
  const StateDict& pattern = *part.asked.pattern;
  part.warnings.warn_of_keys(Code::lacks_keys,
                             fmt::format("only {} has this optimizer state, so it starts from zero",
                                         printable(pattern.path())),
                             part.view.filled);
  std::vector<std::string> lacking;
  for (const Entry* entry : entries_lacking(part.view, pattern, keys)) {
    lacking.push_back(entry->key);
  }
  part.warnings.warn_of_keys(
      Code::lacks_keys, fmt::format("the output lacks these keys of {}", printable(pattern.path())),
      lacking);
}

void lay_out(PartPlan& part, UnmatchedInAll& unmatched_rules) {
  Findings warnings;
  part.layout = part.asked.lay_out(part.state_dict(), warnings);
  Unmatched rules;
  for (const Finding& rule : warnings.take_out(Code::unmatched)) rules.push_back({rule.message});
  unmatched_rules.add_part(rules);
  // Unless a layout file is given, the other formats do not use the layout's boxes, so warnings
  // about those boxes would mislead.
  if (part.sharding() == Sharding::any_layout || !part.options.layout.layout_file.empty()) {
    part.warnings.add(warnings);
  }
  warn_before_writing(part);
}

/// Opens the part for reading. What the key flags leave out must not come along inside an object.
Source& open_source(PartPlan& part, const Runtime& runtime) {
  read_storage_layouts(part.source.emplace(part.state_dict(), runtime));
  const bool copies_records = part.rewrite.format->traits().writes.value().holds_objects &&
                              part.sharding() != Sharding::as_saved;
  if (!copies_records || !part.view.edits.is_selected) return *part.source;
  if (std::optional<StateDict> blanked = blank_unviewed(*part.source)) {
    part.source.reset();
    part.view.shown = std::make_shared<StateDict>(std::move(*blanked));
    read_storage_layouts(part.source.emplace(part.state_dict(), runtime));
  }
  return part.source.value();
}

}  // namespace

std::shared_ptr<const Readable> new_content_of(const WritePlan& plan, const std::string& file) {
  for (const PartPlan& part : plan.parts) {
    for (const auto& [name, content] : part.view.stored->origin().new_side_files) {
      if (part.rewrite.part->prefix + name == file && part.has_optimizer_state()) return content;
    }
  }
  return nullptr;
}

PartView source_of(const WritePlan& plan, const Part& part) {
  const std::shared_ptr<const Readable> content =
      part.files.size() == 1 ? new_content_of(plan, part.files[0]) : nullptr;
  if (!content) return plan.recipe.source.stored(part);
  Location location = part.location;
  location.folder = Folder::of_one_file(location.folder.path(), location.file, content);
  const std::shared_ptr<const StateDict> changed = read_part(location, part.role, plan.runtime);
  return {changed, changed};
}

WritePlan plan_layouts(const Recipe& recipe, const Runtime& runtime) {
  const Inventory& step = recipe.source.inventory();
  if (step.cut_short) throw DamagedError({*step.cut_short});
  check_allowed_codes(recipe.options.allow);
  const LayoutChoice layouts(recipe.options.layout, step, runtime);
  WritePlan plan{recipe, runtime, layouts.world_size()};
  plan.warnings = recipe.warnings;
  if (recipe.keeps_run && step.run) {
    plan.step_folder = step.run->prefix + (step.is_one_file ? "" : name_of(step.path) + "/");
  }

  UnmatchedInAll unmatched;
  for (const Rewrite& rewrite : recipe.rewrites) {
    placing_damage(step, *rewrite.part, [&] { plan_part(plan, rewrite, layouts, unmatched); });
  }
  for (const Rewrite& rewrite : apply_options_to_other_parts(plan, unmatched)) {
    UnmatchedInAll known_already;
    placing_damage(step, *rewrite.part, [&] { plan_part(plan, rewrite, layouts, known_already); });
  }
  require_something_to_write(plan, unmatched);
  require_optimizer_for_options(plan);
  unmatched.report(plan.warnings, Code::unused_flag);
  UnmatchedInAll unmatched_rules;
  for (PartPlan& part : plan.parts) {
    lay_out(part, unmatched_rules);
    warn_of_stale_names(part);
    warn_of_optimizer_doubts(part);
    if (part.asked.pattern) warn_of_lacking_keys(part, recipe.transforms.keys);
  }
  unmatched_rules.report(plan.warnings);
  plan_casts(plan);
  return plan;
}

void plan_bytes(const WritePlan& plan, PartPlan& part) {
  const Format& format = *part.rewrite.format;
  part.of_index.require_no_errors();
  Source& source = open_source(part, plan.runtime);
  const StateDict& state_dict = part.state_dict();
  if (part.sharding() == Sharding::any_layout) {
    part.save_plan =
        plan_save(state_dict, part.layout, part.options.layout, part.warnings,
                  [&](const Entry& entry) { return needs_its_records(source, entry); });
    part.layout.holdings = std::vector<Holding>();
  }
  if (is_a_model(format) && !part.rewrite.is_in_place) {
    part.side_files = files_around(plan.step(), *part.rewrite.part);
  }
  const WriteJob& job =
      part.job.emplace(WriteJob{source, part.options, part.layout, part.save_plan, part.view.edits,
                                part.side_files, part.warnings, part.view.key_actions});
  part.copy = part.rewrite.is_in_place ? format.plan_in_place(job) : format.plan_write(job);
  if (!part.rewrite.file.empty()) part.copy.files.at(0).name = part.rewrite.file;
  part.save_plan = {};
  if (part.sharding() == Sharding::as_saved && part.asked.pattern) {
    part.asked.require_boxes_of_pattern(format.plan_boxes(job), format);
  }
  account_for_left_values(part);
}

SavePlan plan_boxes(const WritePlan& plan, PartPlan& part) {
  if (part.sharding() != Sharding::as_saved) {
    // An index is worth planning without its data files, but not without a word about them.
    const std::vector<Finding> errors = part.of_index.errors();
    if (!errors.empty()) {
      Finding warning = as_warning(errors[0]);
      warning.message += "; reshard would refuse it";
      part.warnings.add(std::move(warning));
    }
    return plan_save(part.state_dict(), part.layout, part.options.layout, part.warnings,
                     [](const Entry&) { return false; });
  }
  plan_bytes(plan, part);
  return part.rewrite.format->plan_boxes(part.job.value());
}

std::vector<KeyAction> list_key_actions(const WritePlan& plan) {
  std::vector<KeyAction> all;
  for (const PartPlan& part : plan.parts) {
    for (const KeyAction& action : part.view.key_actions.listed) {
      all.push_back(action);
      all.back().part = part.rewrite.part->name;
    }
  }
  return all;
}

}  // namespace shardkit
