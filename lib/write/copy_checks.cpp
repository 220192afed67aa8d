// Checking the parts and the files that a write only copies.
#include "lib/base/gather.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/write/write_plan.hpp"

namespace shardkit {

void check_copies(WritePlan& plan, ValidationLevel level) {
  const Inventory& step = plan.step();
  const Runtime& runtime = plan.runtime;
  for (const Part* part : plan.copied_parts) {
    // All of it is copied, whichever keys are selected.
    Findings findings =
        broadcast(*runtime.team, check_part(plan.recipe.source.stored(*part), level, runtime));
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

}  // namespace shardkit
