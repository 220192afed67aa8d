#include "lib/jobs/steps/fate.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/part_check.hpp"
#include "lib/jobs/steps/shape_check.hpp"

namespace shardkit {
namespace {

void warn_of_dropped(std::string_view what, const std::vector<std::string>& names,
                     Findings& warnings) {
  if (names.empty()) return;
  warnings.add(make_finding(
      Code::dropped, {.message = fmt::format("{} left out: {}", what, summarize_names(names))}));
}

}  // namespace

void StepFate::add_written(const Part& part, const CopyPlan& plan) {
  written_.insert(&part);
  replaced_.insert(part.files.begin(), part.files.end());
  add_copied(plan);
  // A writer may also make a small file anew, such as a config with the new world size.
  for (const Attachment& attachment : plan.attachments) {
    const std::string& name = plan.files[attachment.file].name;
    if (attachment.content->path().empty() && name.ends_with(".json")) {
      replaced_.insert(part.prefix + name);
    }
  }
}

void StepFate::add_copied(const CopyPlan& plan) {
  for (const Attachment& attachment : plan.attachments) {
    copied_paths_.emplace(attachment.content->path());
  }
}

bool StepFate::is_copied(const std::string& name) const {
  return copied_paths_.contains(step_.folder.path_of(name));
}

bool StepFate::is_taken(const StepFile& file) const {
  return replaced_.contains(file.name) || is_copied(file.name);
}

Findings StepFate::check_copied_parts(ValidationLevel level, const Runtime& runtime) const {
  Findings warnings;
  for (const Part& part : step_.parts) {
    const auto copied = [&](const std::string& name) { return is_copied(name); };
    if (written_.contains(&part) || std::ranges::none_of(part.files, copied)) continue;
    // All of it is copied, whichever keys are selected.
    OpenPart open = read_part(step_, part, runtime);
    open.selected = open.stored;
    Findings findings = broadcast(*runtime.team, check_part(part, open, level, runtime));
    findings.edit([&](Finding& finding) { place_in_step(step_, part, finding); });

    std::vector<Finding> damage;
    for (Finding finding : findings.listed()) {
      const bool is_error = finding.severity == Severity::error;
      if (is_error && code_of(finding).proves_damage) {
        damage.push_back(std::move(finding));
      } else if (is_error || has_code(finding, Code::unread)) {
        warnings.add(make_finding(
            Code::unread,
            {.file = finding.file, .message = "it is copied unchecked, since " + finding.message}));
      }
    }
    if (!damage.empty()) throw DamagedError(std::move(damage));
  }

  // A copy of a broken config is no worse than the original, and the weights are worth having.
  Findings of_json;
  for (const StepFile& file : step_.files) {
    if (runtime.team->leads() && is_copied(file.name)) check_json_file(step_, file, of_json);
  }
  of_json.edit([](Finding& finding) { finding.severity = Severity::warning; });
  warnings.add(of_json);
  return warnings;
}

void StepFate::warn_of_the_rest(Findings& warnings) const {
  std::vector<std::string> parts;
  for (const Part& part : step_.parts) {
    const auto copied = [&](const std::string& name) { return is_copied(name); };
    if (written_.contains(&part) || std::ranges::all_of(part.files, copied)) continue;
    // The folder's name would mislead if other files in it do come along.
    const std::string folder = step_.folder.path_of(part.prefix);
    const auto next_copied = copied_paths_.lower_bound(folder);
    if (next_copied != copied_paths_.end() && next_copied->starts_with(folder)) {
      std::ranges::remove_copy_if(part.files, std::back_inserter(parts), copied);
    } else {
      parts.push_back(part.label());
    }
  }
  std::vector<std::string> files;
  for (const StepFile& file : step_.files) {
    if (!file.is_in_part && !is_taken(file)) files.push_back(file.name);
  }
  for (const Unread& unread : step_.unread) {
    if (!unread.is_among_files) files.push_back(unread.name);
  }
  warn_of_dropped("these parts of the step are", parts, warnings);
  warn_of_dropped("these files are", files, warnings);
}

}  // namespace shardkit
