// What a write does with each file of its source.
#include <algorithm>
#include <map>
#include <set>

#include "lib/base/text.hpp"
#include "lib/write/casts.hpp"
#include "lib/write/link_rules.hpp"
#include "lib/write/per_rank_files.hpp"
#include "lib/write/write_plan.hpp"

namespace shardkit {
namespace {

using Kind = FileAction::Kind;

class FilePlanner {
 public:
  explicit FilePlanner(WritePlan& plan) : plan_(plan), step_(plan.step()), links_(step_) {
    for (const PartPlan& part : plan.parts) {
      if (part.rewrite.part->pieces.empty()) rewritten_[part.rewrite.part->name] = &part;
      for (const Part* piece : part.rewrite.part->pieces) rewritten_[piece->name] = &part;
      for (const OutputFile& file : part.copy.files) {
        claim_name(part.folder + file.name);
        if (!part.rewrite.is_in_place) written_.insert(part.folder + file.name);
        made_anew_.insert(part.rewrite.part->prefix + file.name);
      }
      for (const std::string& name : part.view.stored->origin().other_copies) {
        other_copies_.insert(part.rewrite.part->prefix + name);
      }
      writers_reasons_.insert(part.copy.side_file_reasons.begin(),
                              part.copy.side_file_reasons.end());
      for (const DataFile& file : part.view.framework_files) {
        writers_reasons_.emplace(file.content->path(), "it belongs to the model");
      }
      for (const Attachment& attachment : part.copy.attachments) {
        taken_by_writers_.emplace(attachment.content->path());
      }
      for (const DataFile& file : part.view.framework_files) {
        taken_by_writers_.emplace(file.content->path());
      }
    }
    for (const Part* part : plan.emptied) emptied_.insert(part->name);
    if (emptied_.empty() || step_.is_one_file) return;
    for (const Pointer& pointer : read_pointers(step_.folder)) {
      if (pointer.step && emptied_.contains(pointer.step->name)) {
        stale_pointers_.insert(pointer.name);
      }
    }
  }

  void plan() {
    for (const StepFile& file : step_.files) {
      plan_.actions.push_back(decide(file));
      if (plan_.actions.back().kind == Kind::copy) copied_.insert(file.name);
    }
    for (const std::string& link : step_.unlisted_links) {
      plan_.actions.push_back(
          {link, Kind::leave_out, "it is a link to logs or data outside the step"});
    }
    const std::vector<std::string> lost(lost_links_.begin(), lost_links_.end());
    plan_.warnings.warn_of_keys(Code::outside_link,
                                "these links lead out of the step to no checkpoint and no file of "
                                "a model, and are not followed",
                                lost);
    for (PartPlan& part : plan_.parts) {
      for (DataFile& file : part.view.framework_files) {
        create(std::move(file), "the framework reads it");
      }
    }
    for (const Part& part : step_.parts) {
      const auto is_copied = [&](const std::string& name) { return copied_.contains(name); };
      if (!rewritten_.contains(part.name) && std::ranges::any_of(part.files, is_copied)) {
        plan_.copied_parts.push_back(&part);
      }
    }
    add_copies();
    for (NewManifest& manifest : plan_.manifests) manifest.follow_output(outputs_, written_);
    warn_of_what_stays_behind(plan_, explained_);
    if (plan_.recipe.keeps_run && step_.run) plan_run(*step_.run);
    warn_of_unchanged_copies();
  }

 private:
  FileAction decide(const StepFile& file) {
    const bool is_stale = is_stale_manifest(name_of(file.name));
    if (is_stale && plan_.recipe.copies(file.name) && renew_manifest(file)) {
      return {file.name, Kind::rewrite, "it lists the digests of the output's files"};
    }
    if (is_stale || stale_pointers_.contains(file.name)) {
      explained_.insert(file.name);
      return {file.name, Kind::leave_out, "it lists files that the output lacks or has changed"};
    }
    const auto found = rewritten_.find(file.part);
    const PartPlan* part = found != rewritten_.end() ? found->second : nullptr;
    if (part != nullptr && is_rewritten_with(file, *part)) {
      return {file.name, Kind::rewrite,
              fmt::format("its part is written as {}", part->rewrite.format->traits().name)};
    }
    if (std::ranges::count(plan_.recipe.joined, file.part, &Part::name) > 0) {
      return {file.name, Kind::rewrite, "its keys go beside those of the weights"};
    }
    const std::string path = step_.folder.path_of(file.name);
    if (const auto said = writers_reasons_.find(path); said != writers_reasons_.end()) {
      explained_.insert(file.name);
      return {file.name, taken_by_writers_.contains(path) ? Kind::rewrite : Kind::leave_out,
              said->second};
    }
    if (taken_by_writers_.contains(path)) return {file.name, Kind::copy, "it belongs to the model"};
    if (file.role == StepFile::Role::side && made_anew_.contains(file.name)) {
      return {file.name, Kind::rewrite, "it describes the output"};
    }
    if (emptied_.contains(file.part)) {
      return {file.name, Kind::leave_out, "its part has no keys, or the key flags leave none"};
    }
    if (part != nullptr && !file.is_loaded_with_part() && !part->rewrite.is_in_place) {
      return {file.name, Kind::leave_out, file.reason};
    }
    if (other_copies_.contains(file.name)) {
      return {file.name, Kind::leave_out, "it is another copy of the weights"};
    }
    if (!plan_.recipe.copies(file.name)) {
      return {file.name, Kind::leave_out, file.reason + ", and the output has only the weights"};
    }
    if (const std::optional<UnfollowedLink> link = links_.link_that_bars(file)) {
      if (link->may_be_state) lost_links_.insert(link->name);
      explained_.insert(file.name);
      return {file.name, Kind::leave_out, "it lies behind a link that leads out of the step"};
    }
    const std::string name = name_in_output(file);
    if (std::shared_ptr<const Readable> content = new_content_of(plan_, file.name)) {
      add({name, std::move(content)});
      return {file.name, Kind::rewrite, "it describes the optimizer, which has a new form"};
    }
    if (std::shared_ptr<const Readable> config = config_after_cast(plan_, file)) {
      add({name, std::move(config)});
      return {file.name, Kind::rewrite, "it names the dtype of the weights"};
    }
    to_copy_.emplace_back(file.name, name);
    return {file.name, Kind::copy, file.reason};
  }

  [[nodiscard]] std::string name_in_output(const StepFile& file) const {
    // A copy of a lone file is a lone file too.
    if (step_.is_one_file && !step_.run) return "";
    return plan_.step_folder + file.name.substr(plan_.recipe.copied_folder.value().size());
  }

  /// Returns false unless the file lists digests, and the output can have new ones.
  bool renew_manifest(const StepFile& file) {
    std::optional<NewManifest> manifest = read_for_renewal(step_, file, name_in_output(file));
    if (manifest && !plan_.can_hash_output) {
      plan_.warnings.add(make_finding(
          Code::dropped,
          {.file = file.name,
           .message = "it is left out, since the digests of uploads are not known; resume without "
                      "verifying it, or write to a disk and copy that"}));
    }
    if (!manifest || !plan_.can_hash_output) return false;
    claim_name(manifest->name);
    plan_.manifests.push_back(std::move(*manifest));
    return true;
  }

  [[nodiscard]] bool is_stale_manifest(const std::string& name) const {
    return std::ranges::any_of(frameworks().manifests, [&](const ManifestRule& rule) {
      return rule.file == name &&
             (!plan_.emptied.empty() || (rule.has_digests && !plan_.parts.empty()));
    });
  }

  static bool is_rewritten_with(const StepFile& file, const PartPlan& part) {
    const bool keeps_format = part.rewrite.format == part.rewrite.part->location.format;
    return file.role == StepFile::Role::in_part ||
           (file.role == StepFile::Role::carried && keeps_format);
  }

  void claim_name(const std::string& name) {
    if (outputs_.insert(name).second) return;
    throw_cannot_run("the side file {} has the name of an output file", quote(name));
  }

  void add(DataFile file) {
    claim_name(file.name);
    plan_.copies.append(plan_.copies.add_file(std::move(file.name)), std::move(file.content));
  }

  void create(DataFile file, std::string reason) {
    plan_.actions.push_back({file.name, Kind::create, std::move(reason)});
    add(std::move(file));
  }

  void add_copies() {
    warn_of_flags_on_carried_files(plan_);
    if (!plan_.recipe.copied_folder) return;
    std::set<std::string> kept = copied_;
    for (const auto& [name, part] : rewritten_) {
      if (part->rewrite.is_in_place && part->rewrite.part->is_one_file) kept.insert(name);
    }
    const RepeatedFiles repeated = plan_per_rank_files(plan_, kept);
    for (const auto& [original, name] : to_copy_) {
      if (!repeated.replaced.contains(original)) add({name, step_.folder.open_existing(original)});
    }
    for (FileAction& action : plan_.actions) {
      if (!repeated.replaced.contains(action.file)) continue;
      action.kind = Kind::rewrite;
      action.reason = "its name holds the number of ranks";
    }
    std::vector<std::string> unchanged;
    for (const RepeatedFiles::Copy& file : repeated.copies) {
      if (!copied_.contains(file.original)) unchanged.push_back(file.name);
      create({plan_.step_folder + file.name.substr(plan_.recipe.copied_folder->size()),
              step_.folder.open_existing(file.original)},
             fmt::format("a new rank needs it, and it is a copy of {}", file.original));
    }
    plan_.warnings.warn_of_keys(
        Code::unused_flag,
        "further ranks get plain copies of the source's files, so the flags do not reach these",
        unchanged);
  }

  /// A job may save its next step meanwhile, so nothing here is read from the run any later.
  void plan_run(const RunAround& run) {
    const std::string step_name = name_of(step_.path);
    for (const Pointer& pointer : run.pointers) {
      // A step that is reached only through a link has the link's name, and needs no pointer.
      if (pointer.name == step_name || !pointer.step || pointer.step->name != step_name) continue;
      if (frameworks().is_run_file(pointer.name)) continue;
      const std::string tag = pointer.is_link ? step_name : name_of(pointer.tag);
      create({run.prefix + pointer.name, std::make_shared<MemoryBytes>(tag)},
             "the job finds the step by it");
      if (pointer.is_link) plan_.links.emplace_back(run.prefix + pointer.name, step_name);
    }
    for (const RunFile& rule : frameworks().run_files) {
      const auto item = std::ranges::find(run.folder.listing(), rule.file, &FileInfo::name);
      if (item == run.folder.listing().end() || item->is_folder) continue;
      if (step_.find_file(rule.copy_of) == nullptr) {
        const std::optional<std::string> bytes =
            run.folder.store().read_head(run.folder.path_of(rule.file), item->size);
        if (!bytes) throw_vanished(run.folder.path_of(rule.file));
        create({run.prefix + rule.file, std::make_shared<MemoryBytes>(*bytes)},
               "it belongs to the run");
      } else {
        create({run.prefix + rule.file, step_.folder.open_existing(rule.copy_of)},
               "the job finds the step by it");
      }
    }
    std::vector<std::string> left = run.above;
    for (const FileInfo& item : run.folder.listing()) {
      if (item.name == step_name) continue;
      if (!outputs_.contains(run.prefix + item.name)) {
        left.push_back(item.name);
      } else if (!item.is_folder) {
        plan_.run_files.push_back(item.name);
      }
    }
    for (const std::string& name : left) {
      plan_.actions.push_back(
          {(step_.is_one_file ? "" : "../") + name, Kind::leave_out, "it lies outside the step"});
    }
  }

  /// Warns of the copies that the layout or the other options were meant to change.
  void warn_of_unchanged_copies() {
    if (!plan_.recipe.copied_folder) return;
    if (!plan_.recipe.rewrites.empty()) return;
    std::vector<std::string> labels;
    for (const Part& part : step_.parts) labels.push_back(part.label());
    plan_.warnings.warn_of_keys(Code::uncut,
                                "no part has ranks, so the layout changes none of these", labels);
  }

  WritePlan& plan_;
  const Inventory& step_;
  LinkRules links_;
  std::set<std::string> lost_links_;
  std::set<std::string> emptied_;  ///< The names of the parts that the key flags leave nothing of.
  std::set<std::string> stale_pointers_;  ///< The files of the step that name such a part.
  std::set<std::string> explained_;       ///< The files whose line in the plan needs no warning.
  std::map<std::string, std::string> writers_reasons_;  ///< By the files' paths.
  std::map<std::string, const PartPlan*> rewritten_;    ///< By the part's name.
  std::set<std::string> outputs_;
  std::set<std::string> written_;  ///< The outputs that hold the parts with ranks.
  std::set<std::string>
      made_anew_;  ///< The writers' files, under the names of their like in the step.
  std::set<std::string, std::less<>> taken_by_writers_;  ///< The paths that writers copy from.
  std::set<std::string> other_copies_;  ///< The copies of weights that are written anew.
  std::set<std::string> copied_;
  /// The files that are copied as they are, by their names in the step and in the output.
  std::vector<std::pair<std::string, std::string>> to_copy_;
};

}  // namespace

std::string_view to_string(FileAction::Kind kind) {
  constexpr std::array kNames = {"rewrite", "copy", "leave_out", "create"};
  return kNames.at(static_cast<size_t>(kind));
}

void plan_files(WritePlan& plan) { FilePlanner(plan).plan(); }

}  // namespace shardkit
