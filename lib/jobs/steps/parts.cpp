#include "lib/jobs/steps/parts.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/steps/choice.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/survey.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {
namespace {

bool has_flat_entries(const StateDict& state_dict) {
  return std::ranges::any_of(state_dict.entries(), is_flat);
}

std::shared_ptr<const StateDict> select_in(const Step& step, const Part& part,
                                           std::shared_ptr<const StateDict> stored) {
  OpenOptions options = step.options;
  // If no part has flat parameters, the first keeps the option, so that its misuse is reported.
  const bool reports_misuse = &part == step.parts.data() && !has_flat_parameters(step);
  if (!options.flat_params.empty() && !has_flat_entries(*stored) && !reports_misuse) {
    options.flat_params.clear();
  }
  std::optional<StateDict> changed = apply_key_options(*stored, options);
  return changed ? std::make_shared<StateDict>(std::move(*changed)) : std::move(stored);
}

/// Throws Error for a sound file that the reader would take for a damaged one.
void require_readable_by_itself(const Step& step, const Part& part, const StateDict& state_dict,
                                const Runtime& runtime) {
  const Findings findings = check_structure(state_dict, runtime);
  for (const Finding& finding : findings.errors()) {
    if (has_code(finding, Code::limit)) throw_cannot_run("{}", finding.message);
    const auto is_alike = [&](const Part& other) {
      return &other != &part && group_of(other.name) == group_of(part.name);
    };
    if (has_code(finding, Code::gap) && std::ranges::any_of(step.parts, is_alike)) {
      throw_cannot_run(
          "it holds one rank's shards; name this file to read it with those of the other ranks");
    }
  }
}

}  // namespace

Step open_step_at(const StepLocation& location, const OpenOptions& options,
                  const Runtime& runtime) {
  Step step = survey_step(location, runtime);
  if (step.parts.empty()) {
    const std::vector<Finding> unread = unread_warnings(step);
    throw_cannot_run("{} holds no checkpoint{}", printable(step.path),
                     unread.empty() ? ""
                                    : fmt::format("; as for {}, {}", printable(*unread[0].file),
                                                  unread[0].message));
  }
  step.options = options;
  if (names_a_model(options)) see_as_model(step, runtime);
  return step;
}

void see_as_model(Step& step, const Runtime& runtime) {
  const ChosenPart weights = choose_weights_part(step, runtime);
  Part& part = step.parts[weights.part - step.parts.data()];
  part.state_dict = read_part(step, part, runtime).stored;
  part.as_model = std::make_shared<StateDict>(
      registry().models->view(*weights.state_dict, *part.state_dict, step.options, runtime));
}

OpenPart read_part(const Step& step, const Part& part, const Runtime& runtime) {
  if (part.is_main) return {.stored = part.state_dict};
  if (part.refusal) return {.refusal = *part.refusal};
  std::shared_ptr<const StateDict> stored = part.state_dict;
  try {
    if (!stored) {
      stored = std::make_shared<StateDict>(read_checkpoint({&part.location, 1}, runtime));
    }
    if (part.is_one_file) require_readable_by_itself(step, part, *stored, runtime);
  } catch (const Error& error) {
    runtime.check_cancelled();
    return {.refusal = error.what()};
  }
  return {.stored = stored};
}

OpenPart open_part(const Step& step, const Part& part, const Runtime& runtime) {
  OpenPart open = read_part(step, part, runtime);
  if (!open.stored) return open;
  open.selected = part.as_model ? part.as_model : select_in(step, part, open.stored);
  return open;
}

bool has_flat_parameters(const Step& step) {
  return std::ranges::any_of(step.parts, [](const Part& part) {
    return part.state_dict && has_flat_entries(*part.state_dict);
  });
}

bool holds_no_data(const StateDict& state_dict) {
  if (state_dict.incomplete() || !state_dict.has_data()) return false;
  // A reader reports the tensors that have a shape and no values.
  std::set<std::string_view> valueless;
  for (const IndexFinding& found : state_dict.findings()) {
    if (has_code(found.finding, Code::no_data)) {
      valueless.insert(found.scope.keys.begin(), found.scope.keys.end());
    }
  }
  bool has_tensors = !valueless.empty();
  for (const Entry& entry : state_dict.entries()) {
    if (!entry.is_tensor || valueless.contains(entry.stored_key())) continue;
    if (entry.tensor_bytes() > 0 || entry.unusable()) return false;
    has_tensors = true;
  }
  return has_tensors || state_dict.entries().empty();
}

std::vector<Finding> unread_warnings(const Step& step) {
  std::vector<Finding> warnings;
  for (const Unread& unread : step.unread) {
    warnings.push_back(make_finding(
        Code::unread, {.file = as_reported(step, unread.name), .message = unread.reason}));
  }
  return warnings;
}

std::string as_reported(const Step& step, const std::string& name) {
  const std::string base = step.main() != nullptr ? step.main()->prefix : "";
  if (name.starts_with(base)) return name.substr(base.size());
  return std::filesystem::path(name).lexically_relative(base.substr(0, base.size() - 1)).string();
}

void place_in_step(const Step& step, const Part& part, Finding& finding) {
  if (part.is_main) return;
  finding.file = as_reported(step, finding.file ? part.prefix + *finding.file : part.name);
}

void UnmatchedOptions::take_from(Findings& findings) {
  const std::vector<Finding> here = findings.take_out(Code::unmatched);
  if (!in_all_) in_all_ = here;
  // A message may end in a hint, which only some parts have reason to give.
  const auto without_hint = [](const Finding& warning) {
    return warning.message.substr(0, warning.message.rfind("; "));
  };
  std::vector<Finding> in_both;
  for (const Finding& earlier : *in_all_) {
    const auto match = std::ranges::find(here, without_hint(earlier), without_hint);
    if (match == here.end()) continue;
    in_both.push_back(match->message.size() > earlier.message.size() ? *match : earlier);
  }
  in_all_ = std::move(in_both);
}

void UnmatchedOptions::add_to(Findings& findings) const {
  if (!in_all_) return;
  for (const Finding& warning : *in_all_) findings.add(warning);
}

std::shared_ptr<const Step> open_step(const std::string& path, const OpenOptions& options) {
  const Runtime runtime{options.resources};
  return std::make_shared<Step>(
      open_step_at(locate_step(store_for(path, runtime), path), options, runtime));
}

StepInfo describe_step(const Step& step) {
  StepInfo info{.path = step.path, .warnings = unread_warnings(step)};
  for (const Part& part : step.parts) {
    info.parts.push_back({.name = part.name,
                          .path = part.location.path,
                          .format = part.format,
                          .bytes = part.bytes,
                          .is_main = part.is_main,
                          .is_piece = part.kind == PartKind::piece});
  }
  return info;
}

}  // namespace shardkit
