// Carrying a plan out, as a list of passes.
#include <filesystem>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/replicas.hpp"
#include "lib/copy/engine.hpp"
#include "lib/write/average_checks.hpp"
#include "lib/write/casts.hpp"
#include "lib/write/losses.hpp"
#include "lib/write/source_checks.hpp"
#include "lib/write/target.hpp"
#include "lib/write/write_plan.hpp"

namespace shardkit {
namespace {

std::vector<const Inventory*> steps_read_by(const Recipe& recipe) {
  std::vector<const Inventory*> steps{&recipe.source.inventory()};
  for (const auto& other : recipe.other_sources) steps.push_back(&other->inventory());
  return steps;
}

/// Tells the target of all that it must not replace, and that it may be no more readable than.
void guard_sources(const WritePlan& plan, Target& target) {
  // Training state is kept even if it is not read. An earlier export in the step may be replaced.
  std::vector<std::string> kept;
  for (const Inventory* step : steps_read_by(plan.recipe)) {
    for (const Part& part : step->parts) {
      if (!part.may_hold_weights()) kept.push_back(part.location.path);
    }
  }
  target.require_apart_from(kept);
  const Inventory& step = plan.step();
  for (const PartPlan& part : plan.parts) {
    target.add_source(part.state_dict());
    const Part& source = *part.rewrite.part;
    if (!source.is_one_file) target.require_apart_from({&source.location.path, 1});
    if (part.rewrite.folder.empty()) continue;
    // A folder between the step's and the part's may be what keeps others out.
    for (std::string above = parent_of(source.prefix); above != "."; above = parent_of(above)) {
      target.add_source_folder(step.folder.path_of(above));
    }
  }
  if (plan.recipe.copied_folder == "" && !step.is_one_file) target.add_source_folder(step.path);
  if (plan.parts.empty() && step.is_one_file) {
    target.add_source(*plan.recipe.source.readable_view(step.parts[0]).stored);
  }
  if (plan.recipe.keeps_run && step.run) target.add_enclosing_folder(step.run->folder.path());
}

/// Adds the files of one copy plan to those of the whole output, and to the report.
void list_files(const CopyPlan& copy, const std::string& folder, std::vector<OutputFile>& files,
                WriteReport& report) {
  for (uint32_t number = 0; number < copy.files.size(); ++number) {
    const OutputFile& file = copy.files[number];
    files.push_back({.name = folder + file.name, .size = file.size});
    report.files.push_back({folder + file.name, file.size, copy.index_file == number});
  }
}

void limit_modes_of_copies(const CopyPlan& copy, const std::string& folder, const Inventory& step,
                           Target& target) {
  for (const Attachment& attachment : copy.attachments) {
    const std::string& name = copy.files[attachment.file].name;
    const std::string path(attachment.content->path());
    if (!path.empty() && !name.empty()) target.add_copy(folder + name, path, step.folder.path());
  }
}

WriteReport describe(const WritePlan& plan) {
  WriteReport report{.format = plan.step().parts[0].format,
                     .actions = plan.actions,
                     .key_actions = list_key_actions(plan)};
  if (!plan.parts.empty() && !plan.parts[0].rewrite.is_in_place) {
    const PartPlan& first = plan.parts[0];
    const std::string& framework = plan.recipe.transforms.framework;
    report.format = framework.empty() ? std::string(first.rewrite.format->traits().name)
                                      : framework.substr(0, framework.find(':'));
    if (first.sharding() != Sharding::whole_tensors) report.world_size = first.layout.world_size;
  }
  for (const PartPlan& part : plan.parts) {
    if (report.resumes.empty() && !plan.recipe.changes_keys() && plan.recipe.copied_folder &&
        part.sharding() == Sharding::any_layout) {
      report.resumes = part.resumes;
    }
    const bool holds_objects = part.rewrite.format->traits().writes.value().holds_objects;
    for (const Entry& entry : part.state_dict().entries()) {
      if (part.options.dry_run && !entry.traits().made_from.empty()) {
        report.mapped.push_back({entry.key, entry.traits().made_from});
      }
      report.tensors += int{entry.is_tensor};
      report.objects += int{!entry.is_tensor && holds_objects};
    }
  }
  return report;
}

/// An output takes one copy of each chunk. Buffers that differ prove no damage, but all ranks'
/// values but one would be lost.
void require_equal_replicas(Source& source, Findings& warnings) {
  const std::vector<Finding> mismatches = list_replica_mismatches(source);
  if (mismatches.empty()) return;
  Findings findings;
  for (const Finding& mismatch : mismatches) findings.add(mismatch);
  findings.require_no_errors();
  std::vector<std::string> keys;
  std::vector<std::string> drifted;
  std::set<std::string_view> may_drift;
  for (const Entry* entry : source.state_dict().with_inputs(source.state_dict().entries())) {
    if (entry->agreement == Agreement::drifting) may_drift.insert(entry->key);
  }
  for (const Finding& mismatch : mismatches) {
    std::vector<std::string>& list = may_drift.contains(mismatch.key.value()) ? drifted : keys;
    if (list.empty() || list.back() != mismatch.key) list.push_back(mismatch.key.value());
  }
  warnings.warn_of_keys(
      Code::drifted_copies,
      "the ranks' copies of these have drifted apart, and the output keeps only the first",
      drifted);
  if (keys.empty()) return;
  throw_cannot_run(
      "the ranks of {} have different values of {}, and the output would keep only one; leave "
      "them out with --exclude",
      printable(source.state_dict().path()), summarize_keys(keys));
}

/// Returns the number of bytes written, on the leader.
int64_t copy_part(WritePlan& plan, PartPlan& part, Target& target) {
  Source& source = part.source.value();
  stop_early_on_overflow(part);
  CopyOutcome outcome;
  proving_masters(plan, part,
                  [&] { outcome = run_copy_plan(source, part.copy, target, part.folder); });
  warn_of_cast_losses(part, outcome.losses);
  if (!source.runtime().team->leads()) return 0;

  // An output with CRCs of its own would vouch for data that nothing has checked.
  const bool output_has_crcs = part.copy.frame != nullptr;
  const std::optional<Finding> unchecked =
      source.no_checksum_warning("so that data was copied unchecked");
  if (unchecked && output_has_crcs) part.warnings.add(*unchecked);
  return outcome.written_bytes;
}

/// Carries out a copy plan that has only attachments.
int64_t copy_files(const WritePlan& plan, const CopyPlan& files, Target& target) {
  if (files.files.empty()) return 0;
  const StateDict no_entries =
      StateDictBuilder({.path = plan.step().path, .folder = plan.step().folder}).finish();
  Source source(no_entries, plan.runtime);
  return run_copy_plan(source, files, target, /*folder=*/"").written_bytes;
}

int64_t write_manifests(const WritePlan& plan, Target& target) {
  CopyPlan files;
  for (const NewManifest& manifest : plan.manifests) {
    files.append(files.add_file(manifest.name), manifest.make(target));
  }
  return copy_files(plan, files, target);
}

/// Runs `work` on one part. The findings of an average have the whole paths of their files already.
void work_on(const WritePlan& plan, const PartPlan& part, const std::function<void()>& work) {
  if (part.state_dict().has_several_origins()) return work();
  placing_damage(plan.step(), *part.rewrite.part, work);
}

WriteReport plan_and_write(const Recipe& recipe, const std::string& path, Target& target) {
  const WriteOptions& options = recipe.options;
  WritePlan plan = plan_layouts(recipe, target.runtime());
  plan.can_hash_output = target.can_read_back();
  guard_sources(plan, target);
  // Reading a compressed record's header may need the scratch space that staging makes.
  if (!options.dry_run) target.stage(plan.warnings);
  for (PartPlan& part : plan.parts) work_on(plan, part, [&] { plan_bytes(plan, part); });
  plan_files(plan);
  plan_unaveraged(plan);

  WriteReport report = describe(plan);
  std::vector<OutputFile> files;
  for (const PartPlan& part : plan.parts) {
    list_files(part.copy, part.folder, files, report);
    limit_modes_of_copies(part.copy, part.folder, plan.step(), target);
  }
  list_files(plan.copies, "", files, report);
  limit_modes_of_copies(plan.copies, "", plan.step(), target);
  for (const NewManifest& manifest : plan.manifests) {
    files.push_back({manifest.name, manifest.size()});
    report.files.push_back({manifest.name, files.back().size});
  }
  for (const std::string& name : plan.run_files) {
    const RunAround& run = plan.step().run.value();
    target.add_copy(run.prefix + name, run.folder.path_of(name), run.folder.path());
  }
  for (const auto& [name, destination] : plan.links) target.make_link(name, destination);
  if (!is_folder_output(files)) report.files[0].name = name_of(path);
  const auto pass_on_warnings = [&] {
    for (const Finding& warning : take_accepted_warnings(plan)) {
      report.warnings.push_back(warning);
      if (options.on_warning) options.on_warning(warning);
    }
  };

  // A target that may not be replaced is refused now, and not only after a long copy.
  target.require_room_for(files);
  if (options.dry_run) {
    pass_on_warnings();
    check_indexes_of_copies(plan);
    pass_on_warnings();
    return report;
  }

  // Damage comes first, since it may be what looks like a loss.
  check_sources(plan);
  pass_on_warnings();
  checking_copies(plan, [&] { report.written_bytes += copy_files(plan, plan.copies, target); });
  pass_on_warnings();
  for (PartPlan& part : plan.parts) {
    work_on(plan, part, [&] { require_equal_replicas(part.source.value(), part.warnings); });
    pass_on_warnings();
    work_on(plan, part, [&] { report.written_bytes += copy_part(plan, part, target); });
    pass_on_warnings();
  }
  report.written_bytes += write_manifests(plan, target);
  target.hand_over();
  if (!plan.runtime.team->leads()) return report;
  for (const Inventory* step : steps_read_by(recipe)) step->require_unchanged(path);
  target.commit(files);
  return report;
}

}  // namespace

WriteReport run_write(const Recipe& recipe, const std::string& target, const Runtime& runtime) {
  try {
    return plan_and_write(recipe, target, *make_target(target, recipe.options.force, runtime));
  } catch (const DamagedError&) {
    // A source that a job is still writing looks damaged too, and that is the better explanation.
    recipe.source.inventory().require_unchanged(target);
    throw;
  } catch (const std::filesystem::filesystem_error& error) {
    throw_cannot_run("cannot look at {}: {}", printable(error.path1().string()),
                     error.code().message());
  }
}

}  // namespace shardkit
