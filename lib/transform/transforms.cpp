#include "lib/transform/transforms.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/registry.hpp"
#include "lib/transform/added_keys.hpp"
#include "lib/transform/copy_keys.hpp"
#include "lib/transform/fresh_state.hpp"
#include "lib/transform/rename.hpp"
#include "lib/transform/select.hpp"
#include "lib/transform/set_values.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {
namespace {

using FlatUnits = std::shared_ptr<const std::vector<FlatUnit>>;

void show(PartView& view, StateDict changed) {
  give_roles(changed);
  view.shown = std::make_shared<StateDict>(std::move(changed));
}

using Kind = FileAction::Kind;

/// Shows `changed`, and gives the plan a line for the keys that it no longer has.
void show_without_some(PartView& view, StateDict changed, Kind kind, std::string reason) {
  const auto is_gone = [&](const Entry& entry) { return changed.find(entry.key) == nullptr; };
  view.key_actions.add(kind, std::move(reason), keys_where(*view.shown, is_gone));
  show(view, std::move(changed));
}

void make_portable(PartView& view, const Runtime& /*runtime*/) {
  const Format* format = registry().find(view.shown->origin().format);
  std::optional<PortableForm> form;
  try {
    if (format != nullptr) form = format->portable_form(*view.shown);
  } catch (const Fault& fault) {
    throw_cannot_run("the optimizer of {} cannot get PyTorch's form: {}",
                     printable(view.shown->path()), fault.what());
  }
  if (!form) return;
  const auto is_new = [&](const Entry& entry) { return view.shown->find(entry.key) == nullptr; };
  view.key_actions.add(Kind::create, "get_state_dict has these keys",
                       keys_where(form->state_dict, is_new));
  view.edits.originals.merge(form->originals);
  view.doubts = std::move(form->doubts);
  show_without_some(view, std::move(form->state_dict), Kind::rewrite,
                    "get_state_dict has other keys for them");
}

Transform joining(std::shared_ptr<const StateDict> other) {
  return [other = std::move(other)](PartView& view, const Runtime&) {
    show(view, joined(*view.shown, *other));
  };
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
    if (!may_have_flat_parameters(view)) return;
    show_without_some(view, unflatten(*view.shown, *units), Kind::rewrite,
                      "--flat-params gives their parameters keys of their own");
  };
}

bool globs_select(std::span<const std::string> include, std::span<const std::string> exclude,
                  const std::string& key) {
  const auto matches = [&](const std::string& glob) { return glob_matches(glob, key); };
  return (include.empty() || std::ranges::any_of(include, matches)) &&
         std::ranges::none_of(exclude, matches);
}

/// Selecting and copying are one transform, since a key that is left out may still be copied.
Transform selecting(const OpenOptions& keys) {
  std::vector<CopyRule> copies;
  for (const std::string& text : keys.copy) copies.push_back(parse_copy_rule(text));
  return [include = keys.include, exclude = keys.exclude, copies](PartView& view, const Runtime&) {
    const std::shared_ptr<const StateDict> all = view.shown;
    show_without_some(view, select_entries(*all, include, exclude, view.unmatched), Kind::leave_out,
                      "the key flags leave them out");
    if (!include.empty() || !exclude.empty()) {
      view.edits.is_selected = [include, exclude](const std::string& key) {
        return globs_select(include, exclude, key);
      };
    }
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

Transform renaming(const TransformRequest& request) {
  return [rules = request.keys.rename, find_weights = request.find_weights](
             PartView& view, const Runtime& runtime) {
    show_without_some(view, rename_entries(*view.shown, rules, view.unmatched), Kind::rewrite,
                      "--rename gives them other names");
    std::optional<StateDict> followed = follow_renamed_parameters(
        *view.shown, rules, find_weights, view.edits, view.unmatched, runtime);
    if (!followed) return;
    const auto is_edited = [&](const Entry& entry) {
      return !entry.is_tensor &&
             !std::ranges::equal(entry.chunks(), view.shown->entry(entry.key).chunks(), {},
                                 &Chunk::record, &Chunk::record);
    };
    view.key_actions.add(Kind::rewrite, "they list the parameters' new names",
                         keys_where(*followed, is_edited));
    show(view, std::move(*followed));
  };
}

Transform seeing_as_model(const TransformRequest& request) {
  return [keys = request.keys, own_files = request.own_files,
          is_for_writer = request.is_for_writer](PartView& view, const Runtime& runtime) {
    WriteNotes notes{view.key_actions, view.losses};
    const ModelRequest asked{keys, *view.stored, own_files, is_for_writer ? &notes : nullptr,
                             runtime};
    const Models& models = *registry().models;
    std::optional<StateDict> model = names_a_model(keys)
                                         ? models.view(*view.shown, asked)
                                         : models.view_for_export(*view.shown, asked);
    view.is_model = model.has_value();
    if (model) show(view, std::move(*model));
  };
}

Transform marking_float32(std::vector<DataFile> configs, DType dtype) {
  return [configs = std::move(configs), dtype](PartView& view, const Runtime&) {
    std::optional<StateDict> marked = registry().models->mark_float32(*view.shown, configs, dtype);
    if (marked) show(view, std::move(*marked));
  };
}

Transform averaging(const TransformRequest& request) {
  return [earlier = request.earlier_sources, weight = request.weight.value(), cast = request.cast](
             PartView& view, const Runtime&) {
    std::vector<WeightedSource> sources = earlier;
    sources.push_back({view.shown.get(), weight});
    show(view, averaged(sources, cast));
  };
}

Transform fitting_to_framework(const TransformRequest& request) {
  return [target = request.framework, own_files = request.own_files, dtype = request.cast.dtype](
             PartView& view, const Runtime& runtime) {
    WriteNotes notes{view.key_actions, view.losses};
    const Models& models = *registry().models;
    if (!view.is_model) {
      const OpenOptions options{.dequantize_to = dtype};
      view.shown = std::make_shared<StateDict>(
          models.view(*view.shown, {options, *view.stored, own_files, &notes, runtime}));
      view.is_model = true;
    }
    FrameworkOutput output =
        models.for_framework(*view.shown, target, dtype, notes, runtime).value();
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
          {fmt::format("--set {} matches no key that is written", quote(rule.glob)),
           hint_for_unmatched(*view.shown, rule.glob), /*stops_job=*/true});
      return;
    }
    show(view, set_values(*view.shown, keys, rule, runtime));
    view.key_actions.add(Kind::rewrite, "--set gives them another value", keys);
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
    view.key_actions.add(Kind::rewrite, "they are padded for the new ranks",
                         keys_where(*view.shown, is_flat));
  };
}

Transform filling(const TransformRequest& request) {
  return [pattern = request.filled_like, keys = request.keys](PartView& view, const Runtime&) {
    const std::vector<const Entry*> state =
        state_that_starts_from_zero(entries_lacking(view, *pattern, keys), *view.shown, *pattern);
    if (state.empty()) return;
    for (const Entry* entry : state) view.filled.push_back(entry->key);
    view.key_actions.add(Kind::create, "--like has this state, which starts from zero",
                         view.filled);
    show(view, with_zeros_like(*view.shown, state));
  };
}

}  // namespace

std::vector<const Entry*> entries_lacking(const PartView& view, const StateDict& pattern,
                                          const OpenOptions& keys) {
  std::vector<const Entry*> lacking;
  for (const Entry& entry : pattern.entries()) {
    if (view.shown->find(entry.key) != nullptr || entry.role == EntryRole::per_rank_state) continue;
    // --include is for the keys before --rename, so then only the source can tell what it chose.
    const bool is_new_name = !keys.rename.empty() && view.stored->find(entry.key) == nullptr &&
                             !view.edits.originals.contains(entry.key);
    if (globs_select(is_new_name ? std::span<const std::string>() : keys.include, keys.exclude,
                     entry.key)) {
      lacking.push_back(&entry);
    }
  }
  return lacking;
}

Transforms list_transforms(const TransformRequest& request) {
  const OpenOptions& keys = request.keys;
  Transforms list;
  if (request.is_portable) list.emplace_back(make_portable);
  for (const auto& other : request.joined_parts) list.push_back(joining(other));
  if (request.flat_units && !request.repad_for) list.push_back(unflattening(request.flat_units));
  if (!keys.include.empty() || !keys.exclude.empty() || !keys.copy.empty()) {
    list.push_back(selecting(keys));
  }
  if (!keys.rename.empty()) list.push_back(renaming(request));
  if (names_a_model(keys) || request.is_export) list.push_back(seeing_as_model(request));
  if (request.cast.dtype) list.push_back(marking_float32(request.configs, *request.cast.dtype));
  if (request.weight) list.push_back(averaging(request));
  if (!request.framework.empty()) list.push_back(fitting_to_framework(request));
  for (const std::string& rule : request.set) list.push_back(setting(rule));
  if (request.flat_units && request.repad_for) {
    list.push_back(repadding(request.flat_units, *request.repad_for));
  }
  if (request.filled_like) list.push_back(filling(request));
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

void UnmatchedInAll::add_part_left_out(const Unmatched& of_part) {
  if (!in_all_) return;
  std::erase_if(*in_all_, [&](const UnmatchedOption& option) {
    return option.is_exclusion &&
           std::ranges::count(of_part, option.complaint, &UnmatchedOption::complaint) == 0;
  });
}

void UnmatchedInAll::report(Findings& findings, Code code) const {
  for (const UnmatchedOption& option : in_all_.value_or(Unmatched())) {
    if (option.stops_job) throw Error(option.complaint + option.hint);
    findings.add(make_finding(code, {.message = option.complaint + option.hint}));
  }
}

}  // namespace shardkit
