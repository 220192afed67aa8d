#include "lib/write/other_parts.hpp"

#include <algorithm>
#include <set>

#include "lib/base/text.hpp"
#include "lib/format/cast_choice.hpp"
#include "lib/format/registry.hpp"
#include "lib/transform/rename.hpp"

namespace shardkit {
namespace {

bool is_changed(const PartView& view, const WriteOptions& options) {
  return !view.key_actions.listed.empty() || !view.edits.originals.empty() ||
         !view.edits.stale_names.empty() ||
         view.shown->empty_containers().size() != view.stored->empty_containers().size() ||
         cast_of(options).changes(*view.shown);
}

/// Nothing if no writer gives the part's files again, in their format and under their names.
std::optional<Rewrite> rewrite_in_place(const Part& part, const Recipe& recipe) {
  const size_t outside = recipe.copied_folder.value().size();
  const Format* of_files = registry().find(part.format);
  const std::optional<WriteTraits> writes =
      of_files != nullptr ? of_files->traits().writes : std::nullopt;
  if (part.files.size() == 1 && writes && writes->sharding == Sharding::whole_tensors) {
    // A copy of a lone file is a lone file too, and has the target's name.
    const Inventory& step = recipe.source.inventory();
    return Rewrite{
        .part = &part,
        .format = of_files,
        .folder = part.prefix.substr(outside),
        .is_in_place = true,
        .file = step.is_one_file && !step.run ? "" : part.files[0].substr(part.prefix.size())};
  }
  const Format* format = part.location.format;
  if (!format->can_write_in_place(*recipe.source.stored(part).stored)) return std::nullopt;
  return Rewrite{&part, format, part.prefix.substr(outside), /*is_in_place=*/true};
}

/// A rule that changes any name at all, such as `^=module.`, is meant for the weights. In a file of
/// training state it would change the names that the framework looks for.
void drop_rules_for_any_name(std::vector<std::string>& rules) {
  std::erase_if(rules, [&](const std::string& rule) {
    return RenameRule(rule).apply(kNoOnesName) != kNoOnesName;
  });
}

/// The recipe's transforms, without those that concern only the weights.
TransformRequest request_for_copy(const Recipe& recipe, const StateDict& stored) {
  const TransformRequest& all = recipe.transforms;
  TransformRequest request{.keys = all.keys, .find_weights = all.find_weights, .set = all.set};
  request.keys.model.clear();
  request.keys.mapping.clear();
  if (recipe.source.inventory().parts.size() > 1 &&
      std::ranges::count(stored.entries(), EntryRole::weight, &Entry::role) == 0) {
    drop_rules_for_any_name(request.keys.rename);
  }
  return request;
}

bool is_needed_by_written_shards(const WritePlan& plan, const Part& part) {
  return frameworks().says(Named::needed_by_shards, name_of(part.name)) != nullptr &&
         std::ranges::any_of(plan.parts, [&](const PartPlan& written) {
           return written.rewrite.part->prefix == part.prefix;
         });
}

}  // namespace

std::vector<Rewrite> apply_options_to_other_parts(WritePlan& plan, UnmatchedInAll& unmatched) {
  const Recipe& recipe = plan.recipe;
  if (!recipe.changes_contents()) return {};
  const OpenOptions& keys = recipe.transforms.keys;
  std::vector<Rewrite> rewrites;
  std::vector<std::string> unreached;
  std::set<const Part*> written(recipe.joined.begin(), recipe.joined.end());
  for (const Rewrite& rewrite : recipe.rewrites) {
    written.insert(rewrite.part);
    written.insert(rewrite.part->pieces.begin(), rewrite.part->pieces.end());
  }
  for (const Part& part : plan.step().parts) {
    const bool is_copied = recipe.copies(part.prefix);
    if (written.contains(&part) || (!is_copied && !recipe.selects_keys())) continue;
    PartView view = placing_damage(plan.step(), part, [&] { return source_of(plan, part); });
    if (!view.stored) {
      if (is_copied && recipe.changes_keys()) unreached.push_back(part.label());
      continue;
    }
    TransformRequest request{.keys = {.include = keys.include, .exclude = keys.exclude}};
    if (is_copied) request = request_for_copy(recipe, *view.stored);
    const auto transformed = [&] {
      return apply_transforms(list_transforms(request), source_of(plan, part), plan.runtime);
    };
    view = placing_damage(plan.step(), part, transformed);
    // The check of the copies reports a damaged part, whose keys cannot all be known.
    if (view.shown->incomplete()) continue;
    if (is_copied) {
      unmatched.add_part(view.unmatched);
    } else {
      unmatched.add_part_left_out(view.unmatched);
    }
    if (is_copied && view.shown->entries().empty() && is_needed_by_written_shards(plan, part)) {
      request.keys.include.clear();
      view = placing_damage(plan.step(), part, transformed);
    }
    if (view.shown->entries().empty() && !view.stored->entries().empty()) {
      plan.emptied.push_back(&part);
    } else if (is_copied && is_changed(view, recipe.options)) {
      if (std::optional<Rewrite> rewrite = rewrite_in_place(part, recipe)) {
        rewrite->transforms = std::move(request);
        rewrites.push_back(std::move(*rewrite));
      } else {
        unreached.push_back(part.label());
      }
    }
  }
  plan.warnings.warn_of_keys(
      Code::unused_flag,
      "these parts can only be copied as they are, so the flags do not reach their keys",
      unreached);
  return rewrites;
}

}  // namespace shardkit
