#include "lib/verdict/run_judge.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/verdict/missing_parts.hpp"

namespace shardkit {
namespace {

/// A job may save its optimizer only every few steps, so this many earlier ones are searched for
/// one.
constexpr size_t kMostEarlierSteps = 16;

Folder open_run(const std::string& path, const Runtime& runtime) {
  const std::shared_ptr<const Store> store = store_for(path, runtime);
  const std::optional<FileInfo> info = store->stat(path);
  if (!info || !info->is_folder) throw_cannot_run("{}: no such folder", printable(path));
  return {store, path};
}

void add_facts(const Inventory& step, StepSummary& summary) {
  for (const StepFile& file : step.files) summary.bytes += file.size;
  if (step.parts.empty()) return;
  const auto weights = std::ranges::find_if(step.parts, &Part::may_hold_weights);
  summary.format = (weights != step.parts.end() ? *weights : step.parts[0]).format;
  summary.world_size = step.world_size();
}

void set_verdict(StepSummary& step, Verdict verdict, Finding reason) {
  step.verdict = verdict;
  step.finding = std::move(reason);
}

/// Whether the side file is JSON that no profile knows, and that lies with none of the job's parts.
bool is_stray_json(const Inventory& step, const StepFile& file) {
  if (!file.name.ends_with(".json") || is_loose_state(step, file)) return false;
  if (file.name == name_of(file.name)) {
    return std::ranges::none_of(std::array{Named::marker, Named::config, Named::model_file},
                                [&](Named kind) { return frameworks().says(kind, file.name); });
  }
  return std::ranges::none_of(step.parts, [&](const Part& part) {
    return part.role != PartRole::further && !part.prefix.empty() &&
           file.name.starts_with(part.prefix);
  });
}

enum class Maker : std::uint8_t { the_job, unknown, another_job };

/// Who wrote the file that a finding is about. A name may show that another job is adding it. So
/// may the end marker of the step's own save, if the file is none that a job is known to need.
Maker maker_of(const Inventory& step, const Finding& finding) {
  const auto has_own_weights = [](const Part& part) {
    return part.may_hold_weights() && !is_by_product(part.name);
  };
  if (!finding.file || std::ranges::none_of(step.parts, has_own_weights)) return Maker::the_job;
  const StepFile* file = step.find_file(*finding.file);
  const auto part = std::ranges::find(step.parts, file != nullptr ? file->part : "", &Part::name);
  const bool is_in_part = part != step.parts.end();
  const bool is_own_state = is_in_part && !part->may_hold_weights() && part->prefix.empty();
  if (is_by_product(*finding.file) && !is_own_state) return Maker::another_job;
  if (file == nullptr || !has_end_marker(step) ||
      step.is_needed(is_in_part ? part->name : file->name)) {
    return Maker::the_job;
  }
  if (!is_in_part) return is_stray_json(step, *file) ? Maker::another_job : Maker::the_job;
  const bool may_be_export =
      part->role == PartRole::further && !part->prefix.empty() && !part->is_locked_to_ranks();
  return may_be_export ? Maker::unknown : Maker::the_job;
}

/// A job that has saved its weights in shards resumes from those, whatever it has put beside them
/// for from_pretrained.
bool is_misfit_beside_shards(const Inventory& step, const Finding& finding) {
  return has_code(finding, Code::misfit) && std::ranges::any_of(step.parts, [](const Part& part) {
           const bool is_sharded =
               part.is_locked_to_ranks() || part.location.format == &registry().default_target();
           return is_sharded && part.may_hold_weights();
         });
}

void set_doubt(StepSummary& step, Finding reason) {
  reason.message +=
      "; if the job does without it, pass --allow-partial, and else leave the step out with "
      "--steps";
  set_verdict(step, Verdict::unknown, std::move(reason));
}

std::shared_ptr<const KnownStep> remember(Inventory step, const StepFindings& checked) {
  for (Part& part : step.parts) part.state_dict = nullptr;
  const bool has_rank_hole = std::ranges::any_of(checked.findings.listed(), [](const Finding& one) {
    return has_code(one, Code::rank_hole) && one.file;
  });
  return std::make_shared<KnownStep>(KnownStep{std::move(step), checked.has_floating_weights,
                                               checked.has_optimizer, has_rank_hole,
                                               checked.parts_with_parameters});
}

void judge_contents(const Inventory& step, const StepFindings& checked, JudgedStep& judged) {
  std::ranges::copy_if(checked.findings.listed(), std::back_inserter(judged.warnings),
                       [](const Finding& one) { return one.severity == Severity::warning; });
  const std::vector<Finding> errors = checked.findings.errors();
  const auto damage = std::ranges::find_if(errors, [&](const Finding& error) {
    return proves_damage(error) && maker_of(step, error) == Maker::the_job;
  });
  if (damage != errors.end()) {
    set_verdict(judged.summary, Verdict::unsound, *damage);
  } else if (!errors.empty() && maker_of(step, errors[0]) == Maker::unknown) {
    set_doubt(judged.summary, errors[0]);
  } else if (!errors.empty()) {
    set_verdict(judged.summary, Verdict::unknown, errors[0]);
  } else if (checked.no_weights && step.unread.empty()) {
    set_verdict(judged.summary, Verdict::unsound, *checked.no_weights);
  } else if (checked.no_weights) {
    set_verdict(judged.summary, Verdict::unknown, step.unread[0]);
  } else if (step.files.empty() && step.unread.empty()) {
    set_verdict(judged.summary, Verdict::unsound,
                make_finding(Code::missing_metadata, {.message = "the folder holds no files"}));
  } else if (step.parts.empty()) {
    set_verdict(judged.summary, Verdict::unknown,
                make_finding(Code::unread, {.message = "it holds files, but no checkpoint in a "
                                                       "format that shardkit knows"}));
  } else {
    judged.known = remember(step, checked);
  }
}

/// Says more of a step that is not sound by itself, by the sound one before it.
void explain_by(const Inventory& earlier, const Inventory& step, StepSummary& summary) {
  Finding& reason = summary.finding.value();
  if (summary.verdict == Verdict::unknown && step.parts.empty() && is_start_of(step, earlier)) {
    set_verdict(summary, Verdict::unsound,
                make_finding(Code::missing_part,
                             {.message = "it has none of the parts that the earlier steps have"}));
  } else if (has_code(reason, Code::missing_metadata) && reason.file) {
    const std::optional<std::string> index = find_index_that_may_fit(step, *reason.file, earlier);
    if (!index) return;
    reason.message += fmt::format(
        "; {} may fit, since its data files have the same names and sizes: copy it into this step, "
        "and `shardkit validate` proves it by each record's shape and CRC",
        printable(*index));
  }
}

}  // namespace

RunJudge::RunJudge(const std::string& path, const RunOptions& options, const Runtime& runtime)
    : options_(options), runtime_(runtime), folder_(open_run(path, runtime)) {}

RunListing RunJudge::list() {
  return list_run(folder_, options_.steps,
                  [&](const RunSeries& series) { return can_resume(series); });
}

std::unique_ptr<const Checkpoint> RunJudge::open(const RunEntry& entry) const {
  if (entry.is_broken_link) throw_cannot_run("it is a broken link");
  // A store watches all that it has opened, and the trainer may delete an old step meanwhile.
  const Folder run(folder_.store().fresh(), folder_.path(), entry);
  Finder finder;
  StepLocation location = finder.locate_step_in(run, entry);
  // A number that no word shows to count steps may count runs, as in "seed2".
  if (entry.is_folder) location.is_surely_a_step = frameworks().counts_steps(Name(entry.name));
  Inventory step = take_inventory(location, finder, runtime_);
  step.require_all_read();
  return std::make_unique<Checkpoint>(std::move(step), OpenOptions{.exclude = options_.exclude},
                                      runtime_);
}

JudgedStep RunJudge::judge_alone(const RunEntry& entry, ValidationLevel level) const {
  JudgedStep judged{.summary = {.path = folder_.path_of(entry.name)}};
  try {
    const std::unique_ptr<const Checkpoint> step = open(entry);
    add_facts(step->inventory(), judged.summary);
    judged.inventory = step->inventory();
    if (!entry.is_unfinished) {
      const auto is_waived = [&](const Finding& error) {
        if (is_misfit_beside_shards(step->inventory(), error)) return true;
        const Maker maker = maker_of(step->inventory(), error);
        return maker == Maker::another_job || (maker == Maker::unknown && options_.allow_partial);
      };
      judge_contents(step->inventory(), check_step(*step, {.level = level}, runtime_, is_waived),
                     judged);
    }
  } catch (const IoError&) {
    runtime_.check_cancelled();
    if (!entry.is_unfinished) throw;
  } catch (const DamagedError& damage) {
    const Finding& reason = damage.findings().at(0);
    set_verdict(judged.summary, proves_damage(reason) ? Verdict::unsound : Verdict::unknown,
                reason);
  } catch (const Error& error) {
    set_verdict(judged.summary, Verdict::unknown,
                make_finding(Code::unread, {.message = error.what()}));
  }
  if (entry.is_unfinished) {
    set_verdict(judged.summary, Verdict::unsound,
                make_finding(Code::missing_metadata,
                             {.message = "its name marks a save that has not finished"}));
  }
  return judged;
}

JudgedStep RunJudge::judge(const RunSeries& series, size_t position, ValidationLevel level) {
  JudgedStep judged = judge_alone(series[position], level);
  known_[series[position].name] = judged.known;
  if (position > kMostEarlierSteps) known_.erase(series[position - kMostEarlierSteps - 1].name);
  // The earlier steps are not even opened if nothing is held to them.
  if (judged.known && !options_.allow_partial) {
    hold_to(sound_steps_before(series, position, judged.known.get()), judged);
  } else if (!judged.known && judged.inventory && !series[position].is_unfinished) {
    const std::vector<const KnownStep*> earlier = sound_steps_before(series, position, nullptr);
    if (!earlier.empty()) explain_by(earlier[0]->inventory, *judged.inventory, judged.summary);
  }
  return judged;
}

void RunJudge::hold_to(std::span<const KnownStep* const> earlier, JudgedStep& step) const {
  if (options_.allow_partial) return;
  const std::optional<Lack> lack = find_lack(*step.known, earlier);
  const std::vector<Finding> unmet = find_unmet_requirements(step.known->inventory);
  if (lack && lack->weight == Lack::Weight::sure) {
    set_verdict(step.summary, Verdict::unsound, lack->finding);
  } else if (!unmet.empty()) {
    set_verdict(step.summary, Verdict::unsound, unmet[0]);
  } else if (lack && lack->weight == Lack::Weight::remark) {
    step.warnings.push_back(as_warning(lack->finding));
  } else if (lack) {
    set_doubt(step.summary, lack->finding);
  }
}

bool RunJudge::can_resume(const RunSeries& series) {
  constexpr size_t kNewest = 3;
  const std::span<const RunEntry> newest = std::span(series).last(std::min(kNewest, series.size()));
  return std::any_of(newest.rbegin(), newest.rend(), [&](const RunEntry& entry) {
    const KnownStep* step = known(entry);
    return step != nullptr && step->has_floating_weights && step->has_optimizer;
  });
}

const KnownStep* RunJudge::known(const RunEntry& entry) {
  const auto [step, is_new] = known_.try_emplace(entry.name);
  if (!is_new) return step->second.get();
  try {
    step->second = judge_alone(entry, ValidationLevel::metadata).known;
  } catch (const ChangedError&) {
    // The trainer is deleting an old step, or another job is exporting one.
    return nullptr;
  }
  return step->second.get();
}

bool RunJudge::shows_end_marker(const RunEntry& entry) const {
  try {
    return entry.is_folder && has_end_marker(folder_.subfolder(entry.name));
  } catch (const ChangedError&) {
    return false;
  }
}

std::vector<const KnownStep*> RunJudge::sound_steps_before(const RunSeries& series, size_t position,
                                                           const KnownStep* step) {
  constexpr size_t kNearest = 2;
  bool seeks_optimizer = step != nullptr && !step->has_optimizer;
  bool seeks_marker = step != nullptr && !has_end_marker(step->inventory);
  std::vector<const KnownStep*> earlier;
  for (size_t back = 1; back <= std::min(position, kMostEarlierSteps); ++back) {
    const RunEntry& entry = series[position - back];
    const bool is_near = earlier.size() < kNearest;
    // A listing is far cheaper than the indexes.
    if (!is_near && !seeks_optimizer && !(seeks_marker && shows_end_marker(entry))) continue;
    const KnownStep* one = known(entry);
    if (one == nullptr) continue;
    const bool has_optimizer = seeks_optimizer && one->has_optimizer;
    const bool has_marker = seeks_marker && has_end_marker(one->inventory);
    if (is_near || has_optimizer || has_marker) earlier.push_back(one);
    seeks_optimizer = seeks_optimizer && !has_optimizer;
    seeks_marker = seeks_marker && !has_marker;
  }
  return earlier;
}

}  // namespace shardkit
