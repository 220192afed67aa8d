#include <algorithm>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/registry.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/verdict/joined_pieces.hpp"
#include "lib/verdict/missing_parts.hpp"
#include "lib/verdict/missing_state.hpp"
#include "lib/verdict/series_counters.hpp"
#include "lib/verdict/shape_conflicts.hpp"

namespace shardkit {
namespace {

StateDict only_tensors_of(const StateDict& state_dict) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(state_dict);
  for (const Entry& entry : state_dict.entries()) {
    if (entry.is_tensor) builder.add_entry(entry);
  }
  builder.keep_findings_of(state_dict);
  return std::move(builder).finish();
}

class StepChecker {
 public:
  StepChecker(const Checkpoint& checkpoint, const ValidateOptions& options, const Runtime& runtime,
              const Waiver& is_waived)
      : checkpoint_(checkpoint),
        step_(checkpoint.inventory()),
        options_(options),
        runtime_(runtime),
        is_waived_(is_waived) {}

  StepFindings run() && {
    step_.require_all_read();
    if (options_.against != nullptr) match_reference(options_.against->inventory());
    for (const Part& part : step_.parts) check(part);
    refuse_weights_behind_broken_link();
    unmatched_.report(result_.findings);
    for (const Finding& finding : missing_) result_.findings.add(finding);
    if (runtime_.team->leads()) check_as_a_whole();
    step_.folder.store().require_unchanged();
    if (refusal_ && !broadcast(*runtime_.team, result_.findings.has_errors())) {
      throw Error(*refusal_);
    }
    return std::move(result_);
  }

 private:
  void add(Findings findings) {
    findings.edit([&](Finding& finding) {
      if (finding.severity == Severity::error && is_waived_ && is_waived_(finding)) {
        finding.severity = Severity::warning;
      }
    });
    result_.findings.add(findings);
  }

  void check_as_a_whole() {
    for (const Finding& warning : step_.unread) result_.findings.add(warning);
    Findings of_names;
    check_files(step_, of_names);
    // A manifest lists the files whose loss a part has reported already.
    for (const Finding& lost : of_names.take_out(Code::missing_file)) {
      const auto& known = result_.findings.listed();
      if (std::ranges::count(known, lost.file, &Finding::file) == 0) of_names.add(lost);
    }
    add(std::move(of_names));
    Findings of_parts;
    shapes_.report(of_parts);
    counters_.report(of_parts);
    add(std::move(of_parts));
    for (const StepFile& file : step_.files) {
      Findings of_file;
      check_json_file(step_, file, of_file);
      add(std::move(of_file));
    }
    check_for_weights();
    if (!result_.findings.has_errors()) {
      add(check_joined_pieces(checkpoint_, options_.level, runtime_));
    }
    if (options_.level >= ValidationLevel::deep && !result_.findings.has_errors()) {
      check_listed_digests(step_, runtime_, result_.findings);
    }
  }

  /// The weights may be whole at the link's other end, once that is mounted.
  void refuse_weights_behind_broken_link() {
    if (refusal_ || std::ranges::any_of(step_.parts, &Part::may_hold_weights)) return;
    for (const std::string& link : step_.broken_links) {
      if (!registry().names_whole_file(name_of(link))) continue;
      refusal_ = fmt::format("cannot read {}: it is a link to nothing",
                             printable(step_.folder.path_of(link)));
    }
  }

  void check_for_weights() {
    if (weights_have_data_) {
      result_.no_weights.reset();
    } else if (result_.no_weights) {
      result_.findings.add(*result_.no_weights);
    } else if (!step_.parts.empty() && std::ranges::none_of(step_.parts, &Part::may_hold_weights)) {
      const Finding finding = make_finding(
          Code::no_data,
          {.message = "all of its parts are training state, and none has the weights"});
      result_.no_weights = as_damage(finding);
      // Without a sign that this is a whole step, it may be a folder of state within one.
      const bool is_a_step = !step_.profiles.empty() && step_.unread.empty();
      result_.findings.add(is_a_step ? *result_.no_weights : finding);
    }
  }

  void match_reference(const Inventory& reference) {
    reference.require_all_read();
    const PartMatch match = match_parts(step_, reference);
    for (const PartPair& pair : match.pairs) counterparts_[pair.a] = pair.b;
    // A plan says nothing of the parts that are only copied.
    if (!match.pairs.empty() && (step_.is_plan() || reference.is_plan())) return;
    for (const Finding& finding : find_missing_parts(match, "the reference")) {
      missing_.push_back(options_.allow_partial ? as_warning(finding) : finding);
    }
    // A conversion has the side files of its own format, and one file has none.
    const auto is_alike = [](const PartPair& pair) { return pair.a->format == pair.b->format; };
    if (step_.is_one_file || !std::ranges::all_of(match.pairs, is_alike)) return;
    const std::vector<Finding> unmet = find_unmet_requirements(step_);
    std::vector<Finding> all_lost = find_lost_side_files(step_, reference, match, "the reference");
    std::ranges::copy(find_lost_markers(step_, reference, "the reference"),
                      std::back_inserter(all_lost));
    for (const Finding& lost : all_lost) {
      // A profile may require the file outright, which is reported without any reference.
      if (std::ranges::count(unmet, lost.file, &Finding::file) == 0) {
        missing_.push_back(as_warning(lost));
      }
    }
  }

  /// A file whose values cannot be interpreted may still prove damaged by its checksums.
  void check_refused_file(const Part& part, Findings& findings) const {
    if (!part.is_one_file || options_.level < ValidationLevel::deep || !runtime_.team->leads()) {
      return;
    }
    const Location& location = part.location;
    const std::shared_ptr<const Readable> file = location.folder.open(location.file);
    try {
      if (file) location.format->check_refused_file(file, runtime_);
    } catch (const Fault& fault) {
      findings.add(make_finding(fault.code_or(Code::bad_metadata),
                                {.file = location.file, .message = fault.what()}));
    }
  }

  /// A file that is lost or a key that is left out would pass for a misfit.
  void check_fit(const Part& part, const PartView& view, Findings& findings) const {
    const OpenOptions& keys = checkpoint_.options();
    const bool is_as_stored = view.shown && keys.rename.empty() && !names_a_model(keys) &&
                              view.shown->entries().size() == view.stored->entries().size();
    if (!is_as_stored || view.stored->incomplete() || step_.is_one_file ||
        part.kind != PartKind::ordinary || !runtime_.team->leads() || findings.has_errors()) {
      return;
    }
    const bool reads_values = options_.level >= ValidationLevel::deep;
    for (Finding& finding : registry().models->check_fit(*view.stored, reads_values, runtime_)) {
      findings.add(std::move(finding));
    }
  }

  void check(const Part& part) {
    const PartView view = checkpoint_.view(part);
    Findings findings = check_part(view, options_.level, runtime_);
    if (!view.shown) check_refused_file(part, findings);
    check_fit(part, view, findings);
    check_missing_state(part, view, options_.level, runtime_, findings);
    shapes_.add_part(part, view);
    if (options_.level >= ValidationLevel::deep && runtime_.team->leads()) {
      counters_.add_part(part, view, runtime_);
    }
    if (view.shown) {
      unmatched_.add_part(view.unmatched);
      ++result_.part_count;
      result_.key_count += std::ssize(view.shown->entries());
      check_against_counterpart(part, *view.shown, findings);
    }
    note_what_it_holds(part, view);
    note_roles(part, view);
    for (Finding& empty : findings.take_out(Code::no_data)) {
      // A job may well have nothing to save in a file of its state.
      if (part.role == PartRole::training_state) continue;
      if (!empty.file && part.name == "." && step_.parts.size() > 1) empty.file = part.label();
      findings.add(std::move(empty));
    }
    findings.edit([&](Finding& finding) { place_in_step(step_, part, finding); });
    add(std::move(findings));
  }

  void check_against_counterpart(const Part& part, const StateDict& state_dict,
                                 Findings& findings) const {
    const auto counterpart = counterparts_.find(&part);
    if (counterpart == counterparts_.end()) return;
    // A job loads such a file whole, so its sampler or scheduler may well have other keys than
    // before.
    const bool is_loaded_whole = part.is_one_file && !step_.is_plan() && step_.parts.size() > 1 &&
                                 options_.against->inventory().parts.size() > 1;
    const bool is_not_meant =
        part.kind == PartKind::per_rank ||
        (part.role != PartRole::weights && !checkpoint_.options().rename.empty());
    if (is_loaded_whole && is_not_meant) return;
    const PartView wanted = options_.against->view(*counterpart->second);
    if (!wanted.shown) {
      findings.add(make_finding(
          Code::unread, {.message = "the reference's part cannot be read: " + wanted.refusal}));
    } else if (is_loaded_whole) {
      check_against(state_dict, only_tensors_of(*wanted.shown), options_.allow_partial, runtime_,
                    findings);
    } else {
      check_against(state_dict, *wanted.shown, options_.allow_partial, runtime_, findings);
      check_parallelism(part, state_dict, *wanted.stored, findings);
    }
  }

  void check_parallelism(const Part& part, const StateDict& selected, const StateDict& reference,
                         Findings& findings) const {
    if (std::ranges::count(selected.entries(), EntryRole::optimizer_state, &Entry::role) == 0) {
      return;
    }
    std::optional<std::string> misfit =
        part.location.format->find_optimizer_misfit(*checkpoint_.stored(part).stored, reference);
    if (misfit) {
      findings.add(make_finding(Code::parallelism_mismatch, {.message = std::move(*misfit)}));
    }
  }

  void note_what_it_holds(const Part& part, const PartView& view) {
    // Among further checkpoints, only an engine's folder can have the job's weights too.
    const bool may_hold_weights =
        part.role == PartRole::weights || (part.role == PartRole::further && !part.is_one_file);
    if (!view.stored) {
      weights_have_data_ = weights_have_data_ || may_hold_weights;
      // A verdict on the rest would pass for one on the model or its optimizer.
      const bool is_needed =
          part.is_one_file
              ? may_hold_weights && std::ranges::all_of(step_.parts, &Part::is_one_file)
              : part.role != PartRole::further;
      if (is_needed && !refusal_) {
        refusal_ = cannot_read(part, view);
      }
    } else if (may_hold_weights && holds_no_data(*view.stored)) {
      result_.no_weights = as_damage(make_finding(
          Code::no_data, {.file = part.label(), .message = "the weights hold no data"}));
    } else if (may_hold_weights && std::ranges::any_of(view.stored->entries(), &Entry::is_tensor)) {
      weights_have_data_ = true;
    }
  }

  void note_roles(const Part& part, const PartView& view) {
    if (part.role == PartRole::optimizer) result_.has_optimizer = true;
    bool has_parameters = false;
    for (const Entry& entry : view.stored ? view.stored->entries() : std::span<const Entry>()) {
      if (entry.role == EntryRole::optimizer_state || lists_parameters(entry)) {
        result_.has_optimizer = true;
      } else if (part.role != PartRole::training_state && is_floating_weight(entry)) {
        result_.has_floating_weights = true;
        if (!has_parameters) has_parameters = ends_like_a_parameter(entry.key);
      }
    }
    if (has_parameters) result_.parts_with_parameters.insert(part.name);
  }

  const Checkpoint& checkpoint_;
  const Inventory& step_;
  const ValidateOptions& options_;
  const Runtime& runtime_;
  const Waiver& is_waived_;
  std::map<const Part*, const Part*> counterparts_;
  std::vector<Finding> missing_;
  UnmatchedInAll unmatched_;
  ShapeConflicts shapes_;
  SeriesCounters counters_;
  bool weights_have_data_ = false;
  std::optional<std::string> refusal_;
  StepFindings result_;
};

}  // namespace

StepFindings check_step(const Checkpoint& checkpoint, const ValidateOptions& options,
                        const Runtime& runtime, const Waiver& is_waived) {
  return StepChecker(checkpoint, options, runtime, is_waived).run();
}

}  // namespace shardkit
