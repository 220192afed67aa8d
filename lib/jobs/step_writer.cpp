#include "lib/jobs/step_writer.hpp"

#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/copy/engine.hpp"

namespace shardkit {
namespace {

/// Runs `work`, and makes the damage that it finds say where in the step it lies.
void placing_damage(const Step& step, const Part& part, const StateDict& state_dict,
                    const std::function<void()>& work) {
  // Findings then have the whole paths of their files.
  if (state_dict.has_other_inputs()) return work();
  try {
    work();
  } catch (const DamagedError& error) {
    std::vector<Finding> findings = error.findings();
    for (Finding& finding : findings) place_in_step(step, part, finding);
    throw DamagedError(std::move(findings));
  }
}

}  // namespace

void protect_training_state(const Step& step, Output& output) {
  for (const Part& part : step.parts) {
    if (!part.may_hold_weights()) output.require_apart_from(step.folder.path_of(part.name));
  }
}

StepWriter::StepWriter(const Step& step, const std::string& target, const ConvertOptions& options,
                       const Runtime& runtime)
    : step_(step),
      options_(options),
      target_(target),
      output_(make_output(target, options.force, runtime)),
      fate_(step),
      edits_(step, options.set) {
  protect_training_state(step, *output_);
}

void StepWriter::put_beneath_pointer(std::string name) {
  pointer_file_ = std::move(name);
  step_prefix_ = name_of(step_.path) + "/";
  output_->add_enclosing_folder(parent_of(step_.path));
}

void StepWriter::add(const Part& part, std::shared_ptr<const StateDict> state_dict,
                     const std::string& folder, ConvertOptions options) {
  placing_damage(step_, part, *state_dict, [&] {
    conversions_.emplace_back(edits_.apply(part, state_dict, output_->runtime()),
                              step_prefix_ + folder, std::move(options), output_->runtime());
  });
  parts_.push_back(&part);
  output_->add_source(*state_dict);
  // A folder between the step's and the part's may be what keeps others out.
  for (std::string above = parent_of(folder.empty() ? folder : part.prefix); above != ".";
       above = parent_of(above)) {
    output_->add_source_folder(step_.folder.path_of(above));
  }
}

void StepWriter::add_new_files(std::vector<DataFile> files) {
  rest_.add_side_files(std::move(files));
}

void StepWriter::copy_the_rest(std::function<bool(const StepFile&)> wanted) {
  is_wanted_in_rest_ = std::move(wanted);
  output_->add_source_folder(step_.path);
}

void StepWriter::warn(const Findings& warnings) {
  for (const Finding& warning : warnings.listed()) {
    report_.warnings.push_back(warning);
    if (options_.on_warning) options_.on_warning(warning);
  }
}

ConvertReport StepWriter::write() && {
  edits_.require_all_applied();
  Findings warnings;
  if (!options_.dry_run) output_->stage(warnings);
  for (size_t i = 0; i < conversions_.size(); ++i) {
    Conversion& conversion = conversions_[i];
    placing_damage(step_, *parts_[i], conversion.state_dict(), [&] { conversion.make_plan(); });
    conversion.describe(report_);
    fate_.add_written(*parts_[i], conversion.plan());
    list_files(conversion.plan(), conversion.folder());
  }
  if (is_wanted_in_rest_) plan_the_rest();
  list_files(rest_, "");
  if (report_.format.empty()) report_.format = step_.parts[0].format;
  fate_.warn_of_the_rest(warnings);
  // A target that may not be replaced is refused now, and not only after a long copy.
  output_->require_room_for(files_);
  pass_on_warnings_of_parts();
  warn(warnings);

  warn(fate_.check_copied_parts(
      options_.dry_run ? ValidationLevel::metadata : ValidationLevel::deep, output_->runtime()));
  if (!options_.dry_run) copy_and_commit();
  return std::move(report_);
}

void StepWriter::plan_the_rest() {
  std::vector<DataFile> files;
  for (const StepFile& file : step_.files) {
    if (fate_.is_taken(file) || !is_wanted_in_rest_(file)) continue;
    files.push_back({.name = step_prefix_ + file.name, .content = step_.folder.open(file.name)});
    if (!files.back().content) {
      throw_cannot_run("{} has vanished", printable(step_.folder.path_of(file.name)));
    }
  }
  if (!pointer_file_.empty()) {
    files.push_back(
        {.name = pointer_file_, .content = std::make_shared<MemoryBytes>(name_of(step_.path))});
  }
  rest_.add_side_files(std::move(files));
  fate_.add_copied(rest_);
}

void StepWriter::list_files(const CopyPlan& plan, const std::string& folder) {
  for (const Attachment& attachment : plan.attachments) {
    const OutputFile& file = plan.files[attachment.file];
    const std::string path(attachment.content->path());
    if (!path.empty() && !file.name.empty()) {
      output_->add_copy(folder + file.name, path, step_.folder.path());
    }
  }
  for (uint32_t number = 0; number < plan.files.size(); ++number) {
    const OutputFile& file = plan.files[number];
    files_.push_back({.name = folder + file.name, .size = file.size});
    report_.files.push_back({.name = file.name.empty() ? name_of(target_) : folder + file.name,
                             .planned_bytes = file.size,
                             .written_last = plan.index_file == number});
  }
}

void StepWriter::pass_on_warnings_of_parts() {
  UnmatchedOptions unmatched;
  Findings all;
  for (Conversion& conversion : conversions_) {
    Findings warnings = conversion.take_warnings();
    if (conversions_.size() > 1) {
      unmatched.take_from(warnings);
      const std::string& folder = conversion.folder();
      if (!folder.empty()) {
        warnings.edit([&](Finding& warning) { warning.file = folder + warning.file.value_or(""); });
      }
    }
    all.add(warnings);
  }
  unmatched.add_to(all);
  warn(all);
}

void StepWriter::copy_and_commit() {
  for (size_t i = 0; i < conversions_.size(); ++i) {
    placing_damage(step_, *parts_[i], conversions_[i].state_dict(),
                   [&] { report_.written_bytes += conversions_[i].copy(*output_); });
  }
  if (!rest_.files.empty()) {
    const StateDict nothing =
        StateDictBuilder({.path = step_.path, .folder = step_.folder}).finish();
    Source source(nothing, output_->runtime());
    report_.written_bytes += run_copy_plan(source, rest_, *output_, /*folder=*/"").written_bytes;
  }
  output_->hand_over();
  if (!output_->runtime().team->leads()) return;
  pass_on_warnings_of_parts();
  output_->commit(files_);
}

ConvertReport explaining_failures(const Step& step, const std::function<ConvertReport()>& work) {
  try {
    return work();
  } catch (const DamagedError&) {
    // A source that a job is still writing looks damaged too, and that is the better explanation.
    step.folder.store().require_unchanged();
    throw;
  } catch (const std::filesystem::filesystem_error& error) {
    throw_cannot_run("cannot look at {}: {}", printable(error.path1().string()),
                     error.code().message());
  }
}

}  // namespace shardkit
