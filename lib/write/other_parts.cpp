#include "lib/write/other_parts.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/format/cast_choice.hpp"
#include "lib/format/registry.hpp"

namespace shardkit {
namespace {

bool is_changed(const PartView& view, const WriteOptions& options) {
  return !view.key_actions.listed.empty() || !view.edits.originals.empty() ||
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

}  // namespace

TransformRequest request_for_other_parts(const Recipe& recipe) {
  TransformRequest request{.keys = recipe.transforms.keys, .set = recipe.transforms.set};
  request.keys.model.clear();
  request.keys.mapping.clear();
  return request;
}

std::vector<Rewrite> apply_options_to_other_parts(WritePlan& plan, UnmatchedInAll& unmatched) {
  const Recipe& recipe = plan.recipe;
  if (!recipe.changes_contents()) return {};
  const OpenOptions& keys = recipe.transforms.keys;
  const Transforms of_copies = list_transforms(request_for_other_parts(recipe));
  const Transforms of_the_rest =
      list_transforms({.keys = {.include = keys.include, .exclude = keys.exclude}});
  std::vector<Rewrite> rewrites;
  std::vector<std::string> unreached;
  for (const Part& part : plan.step().parts) {
    const bool is_copied = recipe.copies(part.prefix);
    if (std::ranges::count(recipe.rewrites, &part, &Rewrite::part) > 0 ||
        std::ranges::count(recipe.joined, &part) > 0 || (!is_copied && !recipe.selects_keys())) {
      continue;
    }
    const PartView view = placing_damage(plan.step(), part, [&] {
      return apply_transforms(is_copied ? of_copies : of_the_rest, recipe.source.stored(part),
                              plan.runtime);
    });
    // The check of the copies reports a damaged part, whose keys cannot all be known.
    if (view.shown && view.shown->incomplete()) continue;
    if (!view.shown) {
      if (is_copied && recipe.changes_keys()) unreached.push_back(part.label());
      continue;
    }
    if (is_copied) {
      unmatched.add_part(view.unmatched);
    } else {
      unmatched.add_part_left_out(view.unmatched);
    }
    if (view.shown->entries().empty() && !view.stored->entries().empty()) {
      plan.emptied.push_back(&part);
    } else if (is_copied && is_changed(view, recipe.options)) {
      if (std::optional<Rewrite> rewrite = rewrite_in_place(part, recipe)) {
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
