// Checking the parts and the files that a write only copies.
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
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

WatchedParts open_watched_parts(const WritePlan& plan) {
  WatchedParts watched;
  for (const Part* part : plan.copied_parts) {
    if (!is_worth_watching(plan.step(), *part)) continue;
    const PartView view = plan.recipe.source.stored(*part);
    if (view.shown && view.shown->has_data()) watched.try_emplace(part, view, plan.runtime);
  }
  return watched;
}

/// Runs `copy`, and shows its reads to the checks of the watched parts.
void watch_copy(WritePlan& plan, WatchedParts& watched, const std::function<void()>& copy) {
  std::map<std::string_view, CarriedCheck*> by_path;
  for (auto& [part, one] : watched) {
    for (const std::string_view path : one.check.paths()) by_path.emplace(path, &one.check);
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
}

/// Collective. Throws DamagedError if the leader's findings of a copied part prove damage. Returns
/// warnings of what could not be checked.
Findings require_sound(const WritePlan& plan, const Part& part, Findings of_leader) {
  Findings findings = broadcast(*plan.runtime.team, std::move(of_leader));
  findings.edit([&](Finding& finding) { place_in_step(plan.step(), part, finding); });
  std::vector<Finding> damage;
  Findings warnings;
  for (const Finding& finding : findings.listed()) {
    if (proves_damage(finding)) {
      damage.push_back(finding);
    } else if (finding.severity == Severity::error || has_code(finding, Code::unread)) {
      warnings.add(make_finding(
          Code::unread,
          {.file = finding.file, .message = "it is copied unchecked, since " + finding.message}));
    }
  }
  if (!damage.empty()) throw DamagedError(std::move(damage));
  return warnings;
}

/// Makes every check that need not wait for the copy, which may take hours. All of a part is
/// copied, whichever keys are selected.
void check_before_copy(WritePlan& plan, ValidationLevel level, const WatchedParts& watched) {
  const Inventory& step = plan.step();
  const Runtime& runtime = plan.runtime;
  for (const Part* part : plan.copied_parts) {
    if (const auto later = watched.find(part); later != watched.end()) {
      require_sound(plan, *part,
                    check_part(later->second.view, ValidationLevel::metadata, runtime));
    } else {
      plan.warnings.add(
          require_sound(plan, *part, check_part(plan.recipe.source.stored(*part), level, runtime)));
    }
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

void check_indexes_of_copies(WritePlan& plan) {
  check_before_copy(plan, ValidationLevel::metadata, {});
}

void checking_copies(WritePlan& plan, const std::function<void()>& copy) {
  WatchedParts watched = open_watched_parts(plan);
  check_before_copy(plan, ValidationLevel::deep, watched);
  watch_copy(plan, watched, copy);
  for (const Part* part : plan.copied_parts) {
    const auto taken = watched.extract(part);
    if (!taken) continue;
    auto& [view, check] = taken.mapped();
    plan.warnings.add(require_sound(
        plan, *part, check_part(view, ValidationLevel::deep, plan.runtime, &check.source())));
    if (check.has_seen_damage()) {
      throw_io(
          "{} failed a CRC while it was copied, and passed when it was read again; is its storage "
          "failing?",
          printable(part->location.path));
    }
  }
}

}  // namespace shardkit
