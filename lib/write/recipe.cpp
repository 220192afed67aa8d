#include "lib/write/recipe.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/own_files.hpp"
#include "lib/write/casts.hpp"

namespace shardkit {
namespace {

Recipe empty_recipe(const Checkpoint& source, const WriteOptions& options) {
  Recipe recipe{source, options, source.request()};
  recipe.transforms.cast = cast_of(options);
  if (options.dtype) recipe.transforms.configs = find_model_configs(source.inventory());
  recipe.transforms.is_for_writer = true;
  recipe.transforms.set = options.set;
  recipe.transforms.find_weights = [&source] {
    const Part* weights = source.find_weights();
    return weights != nullptr ? source.view(*weights).shown : nullptr;
  };
  return recipe;
}

/// The parts that may hold an optimizer's state, by their names or their contents. A mere word is
/// enough, since the answer only ever keeps a part as it is, or refuses.
std::set<const Part*> find_optimizers(const Checkpoint& source) {
  std::set<const Part*> optimizers;
  // One file of a series stands for the others, of which there may be one for each rank.
  std::map<std::string, bool> by_series;
  for (const Part& part : source.inventory().parts) {
    const Name name(part.name);
    const auto [known, is_new] = by_series.try_emplace(
        name.series(), part.role == PartRole::optimizer ||
                           frameworks().says_of_any(Named::whole_state, part.name) != nullptr ||
                           frameworks().has_word(WordList::optimizer, name));
    if (is_new && !known->second && !has_ranks(part)) {
      const std::shared_ptr<const StateDict> stored = source.stored(part).stored;
      known->second = stored && std::ranges::count(stored->entries(), EntryRole::optimizer_state,
                                                   &Entry::role) > 0;
    }
    if (known->second) optimizers.insert(&part);
  }
  return optimizers;
}

/// The parts that have no ranks to change, and that a job cannot do without.
std::vector<const Part*> essential_copies(const Checkpoint& source,
                                          const std::set<const Part*>& optimizers) {
  const std::set<const Part*> weights(source.candidates_for_weights().begin(),
                                      source.candidates_for_weights().end());
  std::vector<const Part*> parts;
  for (const Part& part : source.inventory().parts) {
    const bool is_weights =
        part.role == PartRole::weights && (part.kind == PartKind::piece || weights.contains(&part));
    if (!has_ranks(part) && (is_weights || optimizers.contains(&part))) parts.push_back(&part);
  }
  return parts;
}

/// A link to nothing may stand for a part on a disk that is not mounted, or that was not fetched.
void refuse_unreachable_parts(const Inventory& step) {
  const bool has_weights = std::ranges::count(step.parts, PartRole::weights, &Part::role) > 0;
  for (const std::string& link : step.broken_links) {
    const bool may_be_part = !has_weights ||
                             frameworks().has_word(WordList::optimizer, Name(link)) ||
                             frameworks().says_training_state(link) != nullptr ||
                             frameworks().says(Named::step, link) != nullptr ||
                             frameworks().says(Named::numbered_model, link) != nullptr;
    if (!may_be_part) continue;
    throw_cannot_run(
        "{} is a link to nothing, so the output would lack that part; mend or remove it",
        printable(step.folder.path_of(link)));
  }
}

/// Nothing tells which framework will resume, and so which of their pointers counts.
void refuse_rival_pointers(const RunAround& run) {
  const Pointer& followed = run.pointers[0];
  for (const Pointer& other : run.pointers) {
    if (!other.step || other.step->name == followed.step.value().name ||
        frameworks().are_of_one_framework(followed.name, other.name)) {
      continue;
    }
    throw_cannot_run("in {}, {} leads to {} and {} to {}; mend or remove the one that is stale",
                     printable(run.folder.path()), quote(followed.name), quote(followed.tag),
                     quote(other.name), quote(other.step->name));
  }
}

/// A copy of the shares that each rank saved would fit only the old ranks. Files that are merely
/// numbered from 0 may be such shares too, and only the user can tell.
void refuse_uncut_shares(const Inventory& step, const std::vector<const Part*>& parts,
                         bool copies_when_in_doubt) {
  std::map<std::string, std::vector<const Part*>> by_series;
  for (const Part* part : parts) by_series[Name(part->name).series()].push_back(part);
  for (const auto& [series, members] : by_series) {
    const bool are_of_ranks = members[0]->kind == PartKind::per_rank;
    const bool counts_from_zero = std::ranges::count(Name(members[0]->name).values(), 0) > 0;
    const bool is_in_doubt = counts_from_zero && !copies_when_in_doubt;
    if (members.size() < 2 || (!are_of_ranks && !is_in_doubt)) continue;
    std::vector<std::string> names;
    for (const Part* part : members) names.push_back(part->name);
    throw_cannot_run(
        "{} cannot be cut for other ranks, since these files do not say what they are shares of: "
        "{}{}",
        printable(step.path), summarize_keys(names),
        are_of_ranks ? "" : "; if their numbers are no ranks, --keep-format copies them");
  }
}

/// Rank files that lie among the files of another part are not read as a part of their own, and a
/// copy of them would fit only the old ranks.
void refuse_loose_shards(const Checkpoint& source) {
  std::set<std::string> seen_series;
  for (const Part& part : source.inventory().parts) {
    if (!part.is_one_file || Name(part.name).numbers().empty() ||
        !seen_series.insert(Name(part.name).series()).second ||
        !source.stored(part).holds_one_ranks_shards) {
      continue;
    }
    throw_cannot_run(
        "{} holds one rank's shards, which cannot be cut among the files of another checkpoint; "
        "move each rank's such file into one subfolder",
        printable(part.location.path));
  }
}

/// Whether the source is a lone file, or weights that no job could resume from as they are.
bool is_only_weights(const Checkpoint& source, const std::set<const Part*>& optimizers) {
  const Inventory& step = source.inventory();
  if (step.run) return false;
  if (step.is_one_file) return true;
  const std::vector<Pointer> pointers = read_pointers(step.folder);
  if (!pointers.empty() && pointers[0].step) return false;
  const Part* weights = source.find_weights();
  if (weights == nullptr || !weights->location.format->traits().writes) return false;
  return std::ranges::none_of(step.parts, has_ranks) &&
         (optimizers.empty() || step.files.size() == 1);
}

/// Adds each part that has ranks, in `format` or else in its own.
void add_parts_with_ranks(Recipe& recipe, const Format* format) {
  const Part* weights = recipe.source.find_weights();
  for (const Part& part : recipe.source.inventory().parts) {
    if (!has_ranks(part)) continue;
    recipe.rewrites.insert(&part == weights ? recipe.rewrites.begin() : recipe.rewrites.end(),
                           {&part, format != nullptr ? format : part.location.format, part.prefix});
  }
}

/// Some frameworks save the rest of a state dict in a file beside its shards, and merge the two as
/// they load.
void join_rest_of_state_dict(Recipe& recipe, const Part& weights) {
  for (const Part& part : recipe.source.inventory().parts) {
    if (frameworks().says(Named::rest_of_state_dict, part.name) == nullptr ||
        part.prefix != weights.prefix || !has_ranks(weights)) {
      continue;
    }
    recipe.joined.push_back(&part);
    recipe.transforms.joined_parts.push_back(recipe.source.readable_view(part).stored);
  }
}

/// Every part comes along, and those with ranks and the weights get the format that takes any
/// layout.
Recipe whole_step_in_any_layout(const Checkpoint& source, const WriteOptions& options) {
  const Format& format = registry().default_target();
  if (names_a_model(source.options()) || source.joined_part() != nullptr) {
    return weights_recipe(source, options, format);
  }
  const Inventory& step = source.inventory();
  refuse_pieces(source, source.candidates_for_weights());
  refuse_unreachable_parts(step);
  if (names_a_layout(options.layout)) refuse_loose_shards(source);
  Recipe recipe = empty_recipe(source, options);
  recipe.copied_folder = "";
  recipe.transforms.is_portable = true;
  add_parts_with_ranks(recipe, &format);
  if (step.is_plan()) {
    for (const Part& part : step.parts) recipe.rewrites.push_back({&part, &format, ""});
    return recipe;
  }
  const Part* weights = recipe.rewrites.empty() ? &source.weights() : source.find_weights();
  if (weights != nullptr && !has_ranks(*weights)) {
    recipe.rewrites.insert(recipe.rewrites.begin(), {weights, &format, weights->prefix});
  }
  return recipe;
}

}  // namespace

bool has_ranks(const Part& part) {
  const std::optional<WriteTraits> writes = part.location.format->traits().writes;
  return !part.is_one_file && writes && writes->sharding != Sharding::whole_tensors;
}

const Format& format_of_target(const std::string& name) {
  std::vector<std::string> targets;
  for (const FormatInfo& target : list_formats()) {
    if (!target.is_target) continue;
    if (target.has_dialects && target.name == name.substr(0, name.find(':'))) {
      return registry().default_target();
    }
    if (target.name == name) return *registry().find(name);
    targets.push_back(target.name);
  }
  throw_cannot_run("nothing can be written as {}; the formats are {}", quote(name),
                   join(targets, ", "));
}

Recipe weights_recipe(const Checkpoint& source, const WriteOptions& options, const Format& format) {
  Recipe recipe = empty_recipe(source, options);
  const Part& weights = source.weights();
  recipe.rewrites.push_back({&weights, &format, ""});
  if (!options.format.empty() && options.format != format.traits().name) {
    recipe.transforms.framework = options.format;
  }
  recipe.transforms.is_export = is_a_model(format);
  if (recipe.transforms.is_export || recipe.maps_a_model()) {
    recipe.transforms.own_files = own_files_of(source.inventory(), weights);
    recipe.transforms.configs = recipe.transforms.own_files;
    std::erase_if(recipe.transforms.configs, [](const DataFile& file) {
      return frameworks().says(Named::config, file.name) == nullptr;
    });
  }
  // A model has the files of its base, and neither a lone file nor a piece has any beside it.
  if (recipe.maps_a_model() || weights.is_one_file || !weights.pieces.empty()) return recipe;
  const WriteTraits writes = format.traits().writes.value();
  if (writes.sharding != Sharding::whole_tensors) {
    recipe.copied_folder = weights.prefix;
  } else if (writes.holds_objects) {
    join_rest_of_state_dict(recipe, weights);
  }
  return recipe;
}

Recipe convert_recipe(const Checkpoint& source, const WriteOptions& options,
                      const std::string& format_name) {
  if (format_name == registry().default_target().traits().name) {
    return whole_step_in_any_layout(source, options);
  }
  return weights_recipe(source, options, format_of_target(format_name));
}

void warn_if_format_changes(Recipe& recipe) {
  const Rewrite& weights = recipe.rewrites.at(0);
  const Format& own = *weights.part->location.format;
  if (&own == weights.format || is_a_model(*weights.format)) return;
  recipe.warnings.add(make_finding(
      Code::format_changed,
      {.message = fmt::format("the output is {}, which a program that loads {} cannot load",
                              weights.format->traits().title, own.traits().title)}));
}

Recipe reshard_recipe(const Checkpoint& source, const WriteOptions& options) {
  if (!options.format.empty()) throw_cannot_run("reshard keeps each part's format; use convert");
  const Inventory& step = source.inventory();
  const bool is_model = names_a_model(source.options());
  if (is_model && options.keep_format) {
    throw_cannot_run("with --model there is no step to keep, but only its weights; use convert");
  }
  const std::set<const Part*> optimizers = find_optimizers(source);
  if (is_model || step.is_plan() || (!options.keep_format && is_only_weights(source, optimizers))) {
    Recipe recipe = whole_step_in_any_layout(source, options);
    recipe.keeps_flat = true;
    if (!step.is_plan()) warn_if_format_changes(recipe);
    return recipe;
  }

  if (step.run) refuse_rival_pointers(*step.run);
  refuse_unreachable_parts(step);
  const std::vector<const Part*> essential = essential_copies(source, optimizers);
  refuse_pieces(source, essential);
  refuse_loose_shards(source);
  refuse_uncut_shares(step, essential, /*copies_when_in_doubt=*/options.keep_format);
  // A copy of what cannot be read might fit only its old ranks, too.
  for (const Part* part : essential) {
    if (!part->is_one_file) static_cast<void>(source.readable_view(*part));
  }
  Recipe recipe = empty_recipe(source, options);
  recipe.copied_folder = "";
  recipe.keeps_run = true;
  recipe.keeps_flat = true;
  add_parts_with_ranks(recipe, /*format=*/nullptr);
  return recipe;
}

}  // namespace shardkit
