#include "shardkit/latest.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/inventory/run.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/verdict/missing_parts.hpp"

namespace shardkit {
namespace {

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
  for (const Part& part : step.parts) {
    summary.world_size = std::max(summary.world_size, part.world_size);
  }
}

/// A step that is still being written may fail to open. Returns the finding if `error` is of that
/// kind.
std::optional<Finding> reason_to_be_unfinished(const Error& error) {
  const auto* damage = dynamic_cast<const DamagedError*>(&error);
  if (damage == nullptr || !has_code(damage->findings().at(0), Code::missing_metadata)) {
    return std::nullopt;
  }
  return damage->findings()[0];
}

class Run {
 public:
  Run(const std::string& path, const RunOptions& options, const Runtime& runtime)
      : options_(options),
        runtime_(runtime),
        folder_(open_run(path, runtime)),
        listing_(list_run(folder_, options.steps)) {}

  LatestReport find_latest(const std::function<void(const PassedOver&)>& on_pass_over) {
    LatestReport report{.others = listing_.others};
    for (size_t position = listing_.steps.size(); position-- > 0;) {
      look_for_oldest_sound_before(position);
      const StepSummary step = judge(position, options_.level);
      if (step.verdict == Verdict::unknown) {
        throw_cannot_run("cannot judge {}: {}", printable(step.path), reason_of(step));
      }
      if (step.verdict == Verdict::sound) {
        report.path = step.path;
        break;
      }
      report.passed_over.push_back({step.path, *step.finding});
      if (on_pass_over) on_pass_over(report.passed_over.back());
    }
    return report;
  }

  RunReport list() {
    RunReport report{.others = listing_.others};
    for (size_t position = 0; position < listing_.steps.size(); ++position) {
      report.steps.push_back(judge(position, options_.level));
    }
    return report;
  }

 private:
  /// A step that lacks what all earlier sound ones have is unsound itself. So every sound step has
  /// all that the oldest sound one has, and no other need be looked at.
  struct OldestSound {
    size_t position = 0;
    Inventory step;
  };

  static std::string reason_of(const StepSummary& step) {
    return has_code(*step.finding, Code::unread) ? step.finding->message : to_string(*step.finding);
  }

  void look_for_oldest_sound_before(size_t end) {
    // Only the names of its parts are needed, and these do not depend on every byte.
    const ValidationLevel level = std::min(options_.level, ValidationLevel::headers);
    for (; !oldest_sound_ && looked_at_ < end; ++looked_at_) judge(looked_at_, level);
  }

  StepSummary judge(size_t position, ValidationLevel level) {
    const RunEntry& entry = listing_.steps[position];
    StepSummary summary{.path = folder_.path_of(entry.name)};
    try {
      const Checkpoint step(open_entry(entry), {.exclude = options_.exclude}, runtime_);
      add_facts(step.inventory(), summary);
      if (!entry.is_unfinished) judge_contents(step, position, level, summary);
      if (!entry.is_unfinished && !summary.finding && !oldest_sound_) {
        oldest_sound_ = {position, step.inventory()};
      }
    } catch (const Error& error) {
      runtime_.check_cancelled();
      summary.finding = reason_to_be_unfinished(error);
      summary.verdict = summary.finding ? Verdict::unsound : Verdict::unknown;
      if (!summary.finding) summary.finding = make_finding(Code::unread, {.message = error.what()});
    }
    if (entry.is_unfinished) {
      summary.verdict = Verdict::unsound;
      summary.finding = make_finding(Code::missing_metadata,
                                     {.message = "its name marks a save that has not finished"});
    }
    return summary;
  }

  void judge_contents(const Checkpoint& checkpoint, size_t position, ValidationLevel level,
                      StepSummary& summary) const {
    const Inventory& step = checkpoint.inventory();
    const Inventory* earlier =
        oldest_sound_ && oldest_sound_->position < position ? &oldest_sound_->step : nullptr;
    const StepFindings checked = check_step(checkpoint, {.level = level}, runtime_);
    const std::vector<Finding> errors = checked.findings.errors();
    const auto damage = std::ranges::find_if(
        errors, [](const Finding& error) { return code_of(error).proves_damage; });
    if (damage != errors.end()) {
      summary.finding = *damage;
    } else if (!errors.empty()) {
      summary.verdict = Verdict::unknown;
      summary.finding = errors[0];
      return;
    } else if (step.parts.empty()) {
      summary.finding = explain_lack_of_parts(step, earlier);
    } else if (checked.no_weights) {
      summary.finding = checked.no_weights;
    } else if (checked.lost_rank_file && !options_.allow_partial) {
      summary.finding = checked.lost_rank_file;
    } else if (earlier != nullptr) {
      summary.finding = hold_against(*earlier, step, position);
    }
    if (summary.finding) summary.verdict = Verdict::unsound;
  }

  static Finding explain_lack_of_parts(const Inventory& step, const Inventory* earlier) {
    if (step.unread.empty() && step.files.empty()) {
      return make_finding(Code::missing_metadata, {.message = "the folder holds no files"});
    }
    if (earlier == nullptr || !is_start_of(step, *earlier)) {
      throw_cannot_run("it holds files, but no checkpoint in a format that shardkit knows");
    }
    return make_finding(Code::missing_part,
                        {.message = "it has none of the parts that the earlier steps have"});
  }

  [[nodiscard]] std::optional<Finding> hold_against(const Inventory& earlier, const Inventory& step,
                                                    size_t position) const {
    if (std::optional<Finding> empty = find_empty_part(step, earlier)) return empty;
    if (options_.allow_partial) return std::nullopt;
    return find_first_missing(step, earlier, [&] { return open_step_before(position); });
  }

  /// The nearest one that has parts and is not marked as unfinished.
  [[nodiscard]] std::optional<Inventory> open_step_before(size_t position) const {
    while (position-- > 0) {
      if (listing_.steps[position].is_unfinished) continue;
      try {
        if (Inventory step = open_entry(listing_.steps[position]); !step.parts.empty()) return step;
      } catch (const Error&) {
        runtime_.check_cancelled();
        break;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Inventory open_entry(const RunEntry& entry) const {
    if (entry.is_broken_link) throw_cannot_run("it is a broken link");
    // A store watches all that it has opened, and the trainer may delete an old step meanwhile.
    const Folder run(store_for(folder_.path(), runtime_), folder_.path(), entry);
    Finder finder;
    return take_inventory(finder.locate_step_in(run, entry), finder, runtime_);
  }

  const RunOptions& options_;
  const Runtime& runtime_;
  Folder folder_;
  RunListing listing_;
  std::optional<OldestSound> oldest_sound_;
  size_t looked_at_ = 0;
};

}  // namespace

LatestReport find_latest(const std::string& run_folder, const RunOptions& options,
                         const Resources& resources,
                         const std::function<void(const PassedOver&)>& on_pass_over) {
  const Runtime runtime{resources};
  return Run(run_folder, options, runtime).find_latest(on_pass_over);
}

RunReport list_steps(const std::string& run_folder, const RunOptions& options,
                     const Resources& resources) {
  const Runtime runtime{resources};
  return Run(run_folder, options, runtime).list();
}

}  // namespace shardkit
