#include "lib/jobs/steps/choice.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/parts.hpp"

namespace shardkit {
namespace {

using Parts = std::vector<const Part*>;

Parts all_parts_of(const Step& step) {
  Parts parts;
  for (const Part& part : step.parts) parts.push_back(&part);
  return parts;
}

template <class Test>
Parts parts_where(Parts parts, const Test& test) {
  std::erase_if(parts, [&](const Part* part) { return !test(*part); });
  return parts;
}

/// Keeps those that pass the test, unless none does.
template <class Test>
void prefer(Parts& parts, const Test& test) {
  if (parts.size() < 2) return;
  if (Parts passed = parts_where(parts, test); !passed.empty()) parts = std::move(passed);
}

/// The parts whose selected entries pass the test.
template <class Test>
Parts parts_that_hold(const Step& step, const Parts& parts, const Runtime& runtime,
                      const Test& test) {
  return parts_where(parts, [&](const Part& part) {
    const OpenPart open = open_part(step, part, runtime);
    return open.selected && test(*open.selected);
  });
}

bool has_keys(const StateDict& state_dict) { return !state_dict.entries().empty(); }

/// A damaged part counts too, since it may have had tensors, and choosing it reports the damage.
bool may_have_tensors(const StateDict& state_dict) {
  return state_dict.incomplete() || std::ranges::any_of(state_dict.entries(), &Entry::is_tensor);
}

void refuse_pieces_among(const Step& step, const Parts& parts) {
  std::vector<std::string> names;
  for (const Part* part : parts) {
    if (part->kind == PartKind::piece) names.push_back(part->name);
  }
  if (names.empty()) return;
  throw_cannot_run(
      "{} holds the model-parallel pieces of one model, which shardkit can check but cannot join: "
      "{}",
      printable(step.path), summarize_keys(names));
}

[[noreturn]] void throw_several(const Step& step, const Parts& parts) {
  refuse_pieces_among(step, parts);
  std::vector<std::string> paths;
  for (const Part* part : parts) paths.push_back(part->location.path);
  if (std::ranges::all_of(parts,
                          [](const Part* part) { return part->kind == PartKind::per_rank; })) {
    throw_cannot_run("{} holds a file for each rank, under names that shardkit cannot join: {}",
                     printable(step.path), summarize_keys(paths));
  }
  throw_cannot_run("{} holds {}; name one of {}", printable(step.path),
                   count_of(std::ssize(parts), "checkpoint"), summarize_keys(paths));
}

ChosenPart open_the_one(const Step& step, const Parts& parts, const Runtime& runtime) {
  if (parts.size() > 1) throw_several(step, parts);
  refuse_pieces_among(step, parts);
  OpenPart open = open_part(step, *parts[0], runtime);
  if (!open.selected) {
    throw_cannot_run("cannot read {}: {}", printable(parts[0]->location.path), open.refusal);
  }
  return {parts[0], std::move(open.selected)};
}

/// The parts that may be the one with the weights. There is at least one, and several if nothing
/// decides among them.
Parts candidates_for_weights(const Step& step, const Runtime& runtime) {
  Parts parts = all_parts_of(step);
  const OpenOptions& options = step.options;
  for (const Part* part : parts) {
    if (part->as_model) return {part};
  }
  if (const Part* main = step.main()) {
    // Only globs that ask for keys which the main part lacks lead elsewhere.
    if (options.include.empty() || parts.size() == 1 || main->state_dict->incomplete()) {
      return {main};
    }
    if (!parts_that_hold(step, {main}, runtime, has_keys).empty()) return {main};
  }
  if (!options.include.empty() || !options.exclude.empty()) {
    const Parts with_keys = parts_that_hold(step, parts, runtime, has_keys);
    if (with_keys.empty()) return {parts[0]};
    parts = with_keys;
  }
  prefer(parts, [](const Part& part) { return !names_training_state(part.name); });
  if (std::ranges::any_of(parts, [](const Part* part) { return part->kind == PartKind::piece; })) {
    return parts;
  }
  prefer(parts, [&](const Part& part) {
    const OpenPart open = open_part(step, part, runtime);
    return !open.selected || may_have_tensors(*open.selected);
  });
  prefer(parts,
         [](const Part& part) { return part.kind != PartKind::per_rank || !part.is_one_file; });
  return parts;
}

}  // namespace

ChosenPart choose_weights_part(const Step& step, const Runtime& runtime) {
  return open_the_one(step, candidates_for_weights(step, runtime), runtime);
}

void throw_name_one_of(const Step& step) {
  Parts parts = all_parts_of(step);
  prefer(parts, [](const Part& part) { return !part.is_one_file; });
  throw_several(step, parts);
}

void refuse_pieces(const Step& step) { refuse_pieces_among(step, all_parts_of(step)); }

std::shared_ptr<const StateDict> open_weights(const Step& step) {
  return choose_weights_part(step, Runtime{step.options.resources}).state_dict;
}

ChosenPart find_weights_part(const Step& step, const Runtime& runtime) {
  const Parts parts = candidates_for_weights(step, runtime);
  if (parts.size() > 1 || parts[0]->kind == PartKind::piece) return {};
  return open_the_one(step, parts, runtime);
}

std::shared_ptr<const StateDict> find_weights(const Step& step) {
  return find_weights_part(step, Runtime{step.options.resources}).state_dict;
}

std::shared_ptr<const StateDict> open_part_with_key(const std::string& path, const std::string& key,
                                                    const OpenOptions& options) {
  const Runtime runtime{options.resources};
  const StepLocation location = locate_step(store_for(path, runtime), path);
  // The main part nearly always has the key, and then the rest need not even be listed.
  if (location.main) {
    auto main = std::make_shared<StateDict>(read_selected(*location.main, options, runtime));
    if (main->find(key) != nullptr || main->incomplete()) return main;
  }
  const Step step = open_step_at(location, options, runtime);
  const Parts with_key =
      parts_that_hold(step, all_parts_of(step), runtime,
                      [&](const StateDict& part) { return part.find(key) != nullptr; });
  if (!with_key.empty()) return open_the_one(step, with_key, runtime).state_dict;
  if (std::shared_ptr<const StateDict> weights = find_weights(step)) return weights;
  throw_cannot_run("no part of {} has the key {}", printable(step.path), quote(key));
}

}  // namespace shardkit
