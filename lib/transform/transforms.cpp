#include "lib/transform/transforms.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/registry.hpp"
#include "lib/transform/copy_keys.hpp"
#include "lib/transform/rename.hpp"
#include "lib/transform/select.hpp"
#include "lib/transform/set_values.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {
namespace {

using FlatUnits = std::shared_ptr<const std::vector<FlatUnit>>;

void show(PartView& view, StateDict changed) {
  give_roles(changed, /*is_optimizer=*/false);
  view.shown = std::make_shared<StateDict>(std::move(changed));
}

/// Notes the option as unmatched unless the part has flat parameters, or may have lost them.
bool may_have_flat_parameters(PartView& view) {
  if (view.stored->incomplete() || std::ranges::any_of(view.stored->entries(), is_flat)) {
    return true;
  }
  view.unmatched.push_back(
      {.complaint = "--flat-params does not apply",
       .hint = fmt::format("; {} holds no flat parameter", printable(view.shown->path())),
       .stops_job = true});
  return false;
}

Transform unflattening(FlatUnits units) {
  return [units = std::move(units)](PartView& view, const Runtime&) {
    if (may_have_flat_parameters(view)) show(view, unflatten(*view.shown, *units));
  };
}

/// Selecting and copying are one transform, since a key that is left out may still be copied.
Transform selecting(const OpenOptions& keys) {
  std::vector<CopyRule> copies;
  for (const std::string& text : keys.copy) copies.push_back(parse_copy_rule(text));
  return [include = keys.include, exclude = keys.exclude, copies](PartView& view, const Runtime&) {
    const std::shared_ptr<const StateDict> all = view.shown;
    show(view, select_entries(*all, include, exclude, view.unmatched));
    for (const CopyRule& rule : copies) {
      if (const Entry* original = all->find(rule.key)) {
        show(view, copy_entry(*all, *original, *view.shown, rule.new_key));
        view.edits.originals[rule.new_key] = original->stored_key();
      } else if (!all->incomplete()) {
        view.unmatched.push_back({fmt::format("--copy {} matches no key", quote(rule.key)),
                                  hint_for_unmatched(*all, rule.key), /*stops_job=*/true});
      }
    }
  };
}

Transform renaming(std::vector<std::string> rules) {
  return [rules = std::move(rules)](PartView& view, const Runtime&) {
    show(view, rename_entries(*view.shown, rules, view.unmatched));
  };
}

Transform seeing_as_model(const OpenOptions& keys) {
  return [keys](PartView& view, const Runtime& runtime) {
    show(view, registry().models->view(*view.shown, *view.stored, keys, runtime));
  };
}

Transform averaging(const TransformRequest& request) {
  return [earlier = request.earlier_sources, weight = request.weight.value(),
          dtype = request.dtype](PartView& view, const Runtime&) {
    std::vector<WeightedSource> sources = earlier;
    sources.push_back({view.shown.get(), weight});
    show(view, averaged(sources, dtype));
  };
}

Transform fitting_to_framework(const std::string& target, std::optional<DType> dtype) {
  return [target, dtype](PartView& view, const Runtime& runtime) {
    FrameworkOutput output =
        registry().models->for_framework(*view.shown, target, dtype, runtime).value();
    view.shown = std::move(output.state_dict);
    view.framework_folder = std::move(output.folder);
    view.framework_files = std::move(output.files);
  };
}

Transform setting(const std::string& text) {
  return [rule = parse_set_rule(text)](PartView& view, const Runtime& runtime) {
    // The old values are read, to learn their types.
    check_index(*view.shown, runtime).require_no_errors();
    const std::vector<std::string> keys = keys_to_set(*view.shown, rule);
    if (keys.empty()) {
      view.unmatched.push_back(
          {fmt::format("--set {} matches no key that is written anew", quote(rule.glob)),
           hint_for_unmatched(*view.shown, rule.glob), /*stops_job=*/true});
      return;
    }
    show(view, set_values(*view.shown, keys, rule, runtime));
    for (const std::string& key : keys) {
      view.edits.new_values[view.shown->entry(key).stored_key()] = rule.json;
    }
  };
}

Transform repadding(FlatUnits units, int shards) {
  return [units = std::move(units), shards](PartView& view, const Runtime& runtime) {
    if (!may_have_flat_parameters(view)) return;
    check_index(*view.shown, runtime).require_no_errors();
    show(view, repad(*view.shown, *units, shards));
    view.edits.is_repadded = true;
  };
}

}  // namespace

Transforms list_transforms(const TransformRequest& request) {
  const OpenOptions& keys = request.keys;
  Transforms list;
  if (request.flat_units && !request.repad_for) list.push_back(unflattening(request.flat_units));
  if (!keys.include.empty() || !keys.exclude.empty() || !keys.copy.empty()) {
    list.push_back(selecting(keys));
  }
  if (!keys.rename.empty()) list.push_back(renaming(keys.rename));
  if (names_a_model(keys)) list.push_back(seeing_as_model(keys));
  if (request.weight) list.push_back(averaging(request));
  if (!request.framework.empty()) {
    list.push_back(fitting_to_framework(request.framework, request.dtype));
  }
  for (const std::string& rule : request.set) list.push_back(setting(rule));
  if (request.flat_units && request.repad_for) {
    list.push_back(repadding(request.flat_units, *request.repad_for));
  }
  return list;
}

PartView apply_transforms(const Transforms& transforms, PartView view, const Runtime& runtime) {
  view.shown = view.stored;
  if (!view.stored) return view;
  for (const Transform& transform : transforms) transform(view, runtime);
  return view;
}

void UnmatchedInAll::add_part(const Unmatched& of_part) {
  Unmatched in_both;
  for (const UnmatchedOption& earlier : in_all_.value_or(of_part)) {
    const auto again = std::ranges::find(of_part, earlier.complaint, &UnmatchedOption::complaint);
    if (again != of_part.end()) in_both.push_back(earlier.hint.empty() ? *again : earlier);
  }
  in_all_ = std::move(in_both);
}

void UnmatchedInAll::report(Findings& findings) const {
  for (const UnmatchedOption& option : in_all_.value_or(Unmatched())) {
    if (option.stops_job) throw Error(option.complaint + option.hint);
    findings.add(make_finding(Code::unmatched, {.message = option.complaint + option.hint}));
  }
}

}  // namespace shardkit
