// Checking the parts and the files that a write only copies.
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/write/carried_check.hpp"
#include "lib/write/write_plan.hpp"

namespace shardkit {
namespace {

/// A part that stays open from its copy to its check.
struct WatchedPart {
  WatchedPart(PartView stored, const Runtime& runtime)
      : view(std::move(stored)), check(*view.shown, runtime) {}

  PartView view;
  CarriedCheck check;
};
using WatchedParts = std::map<const Part*, WatchedPart>;

/// A step may have thousands of small parts, which are better read twice than all held open.
bool is_worth_watching(const Inventory& step, const Part& part) {
  int64_t bytes = 0;
  for (const std::string& name : part.files) {
    if (const StepFile* file = step.find_file(name)) bytes += file->size;
  }
  return bytes >= kMiB;
}

/// Runs `copy`, and returns what its reads have proved of the copied parts.
WatchedParts watch_copy(WritePlan& plan, const std::function<void()>& copy) {
  WatchedParts watched;
  std::map<std::string_view, CarriedCheck*> by_path;
  for (const Part* part : plan.copied_parts) {
    if (!is_worth_watching(plan.step(), *part)) continue;
    const PartView view = plan.recipe.source.stored(*part);
    if (!view.shown || !view.shown->has_data()) continue;
    CarriedCheck& check = watched.try_emplace(part, view, plan.runtime).first->second.check;
    for (const std::string_view path : check.paths()) by_path.emplace(path, &check);
  }
  plan.copies.watch_attachments = [&](const Attachment& file, int64_t offset,
                                      std::string_view bytes) {
    const auto found = by_path.find(file.content->path());
    // Bytes in memory that have a file's path are an edit of that file.
    if (found == by_path.end() || file.content->memory() != nullptr) return;
    found->second->take(found->first, offset, bytes);
  };
  copy();
  plan.copies.watch_attachments = nullptr;
  return watched;
}

/// All of a part is copied, whichever keys are selected.
Findings check_copied_part(const WritePlan& plan, const Part& part, ValidationLevel level,
                           WatchedParts& watched) {
  const auto taken = watched.extract(&part);
  if (!taken) return check_part(plan.recipe.source.stored(part), level, plan.runtime);
  return check_part(taken.mapped().view, level, plan.runtime, &taken.mapped().check.source());
}

void check_copies(WritePlan& plan, ValidationLevel level, WatchedParts watched) {
  const Inventory& step = plan.step();
  const Runtime& runtime = plan.runtime;
  for (const Part* part : plan.copied_parts) {
    Findings findings = broadcast(*runtime.team, check_copied_part(plan, *part, level, watched));
    findings.edit([&](Finding& finding) { place_in_step(step, *part, finding); });
    std::vector<Finding> damage;
    for (const Finding& finding : findings.listed()) {
      if (proves_damage(finding)) {
        damage.push_back(finding);
      } else if (finding.severity == Severity::error || has_code(finding, Code::unread)) {
        plan.warnings.add(make_finding(
            Code::unread,
            {.file = finding.file, .message = "it is copied unchecked, since " + finding.message}));
      }
    }
    if (!damage.empty()) throw DamagedError(std::move(damage));
  }

  Findings of_names;
  if (plan.recipe.copied_folder == "") {
    // What the step lacks, its mirror lacks too.
    step.require_all_read();
    check_files(step, of_names);
  } else {
    // One file of a series may have been chosen on purpose, but a part of several must be whole.
    for (const PartPlan& part : plan.parts) {
      const Part& source = *part.rewrite.part;
      const bool is_alone = step.parts.size() == 1;
      if (is_alone || source.name == ".") check_numbering(step, {&source, 1}, of_names);
    }
  }
  // A record of another save has a valid CRC, and a new manifest would vouch for it.
  if (plan.recipe.copied_folder && level >= ValidationLevel::deep) {
    check_listed_digests(step, runtime, of_names);
  }
  of_names.require_no_errors();
  if (plan.recipe.copied_folder == "") plan.warnings.add(of_names);
  // A copy of a broken config is no worse than the original, and the weights are worth having.
  Findings of_json;
  for (const FileAction& action : plan.actions) {
    if (runtime.team->leads() && action.kind == FileAction::Kind::copy) {
      check_json_file(step, *step.find_file(action.file), of_json);
    }
  }
  for (const Finding& finding : of_json.listed()) plan.warnings.add(as_warning(finding));
}

}  // namespace

void check_indexes_of_copies(WritePlan& plan) { check_copies(plan, ValidationLevel::metadata, {}); }

void checking_copies(WritePlan& plan, const std::function<void()>& copy) {
  check_copies(plan, ValidationLevel::deep, watch_copy(plan, copy));
}

}  // namespace shardkit
