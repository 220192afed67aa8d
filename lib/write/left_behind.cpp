// Which of the files that a write leaves out are a loss, and which are worth a warning. It leaves
// all others out by its nature, and their lines in the plan are all that is said of them.
#include <algorithm>
#include <map>
#include <set>

#include "lib/io/tree.hpp"
#include "lib/write/write_plan.hpp"

namespace shardkit {
namespace {

/// Whether a user may take the output for a checkpoint that a job resumes from. An average, or a
/// choice of keys, is one only if it has an optimizer's state.
bool could_resume(const WritePlan& plan) {
  const Recipe& recipe = plan.recipe;
  if (recipe.maps_a_model()) return false;
  if (recipe.copied_folder == "" && !recipe.transforms.weight) return true;
  return std::ranges::any_of(plan.parts, [&](const PartPlan& part) {
    if (!part.rewrite.format->traits().writes.value().holds_objects) return false;
    if (!recipe.transforms.weight && !recipe.selects_keys()) return true;
    const std::span<const Entry> entries = part.state_dict().entries();
    return std::ranges::count(entries, EntryRole::optimizer_state, &Entry::role) > 0;
  });
}

bool is_named_as_state(const Inventory& step, const std::string& name) {
  return frameworks().says_training_state(name) != nullptr ||
         (step.is_needed(name_of(name)) && frameworks().says(Named::job_settings, name) == nullptr);
}

class LeftBehind {
 public:
  explicit LeftBehind(WritePlan& plan)
      : plan_(plan), step_(plan.step()), could_resume_(could_resume(plan)) {
    for (const Part& part : step_.parts) parts_[part.name] = &part;
    for (const PartPlan& part : plan.parts) {
      written_.insert(part.rewrite.part);
      if (could_resume_) {
        state_.insert(part.view.unjoined_state.begin(), part.view.unjoined_state.end());
      }
      for (const std::string& name : part.view.stored->origin().other_copies) {
        other_copies_.insert(part.rewrite.part->prefix + name);
      }
    }
  }

  void warn(const std::set<std::string>& judged) {
    for (const FileAction& action : plan_.actions) {
      const StepFile* file = step_.find_file(action.file);
      if (file == nullptr || action.kind != FileAction::Kind::leave_out) continue;
      if (!judged.contains(file->name)) judge(*file);
    }
    for (const Finding& unread : step_.unread) {
      const std::string& name = unread.file.value();
      if (step_.find_file(name) != nullptr) continue;
      (could_resume_ && is_named_as_state(step_, name) ? state_ : weights_).insert(name);
    }
    add(Code::lost_state, "this training state is left behind", state_);
    add(Code::dropped, "these may hold other weights, and are left out", weights_);
    add(Code::dropped,
        "these files of a model lie outside the folder of the weights, and are left out",
        model_files_);
  }

 private:
  void judge(const StepFile& file) {
    const auto found = parts_.find(file.part);
    const Part* part = found != parts_.end() ? found->second : nullptr;
    if (file.role == StepFile::Role::other_save || other_copies_.contains(file.name) ||
        std::ranges::count(plan_.emptied, part) > 0) {
      return;
    }
    const bool is_whole_part = file.is_loaded_with_part() && !written_.contains(part);
    const std::string& label = is_whole_part ? part->label() : file.name;
    if (is_whole_part ? holds_state(*part) : holds_state(file)) {
      if (could_resume_) state_.insert(label);
    } else if (is_whole_part || file.role == StepFile::Role::unread) {
      weights_.insert(label);
    } else if (is_missed_by_export(file.name)) {
      model_files_.insert(file.name);
    }
  }

  /// An export chooses only among the files around its weights, or takes those of its base. A file
  /// that stays behind in a framework's folder for a model has a nearer one of its name.
  [[nodiscard]] bool is_missed_by_export(const std::string& name) const {
    if (plan_.parts.empty() || !is_a_model(*plan_.parts[0].rewrite.format) ||
        plan_.recipe.maps_a_model()) {
      return false;
    }
    const Frameworks& all = frameworks();
    if (all.says_of_any(Named::model_folder, parent_of(name)) != nullptr &&
        all.says(Named::exported_folder, parent_of(name)) == nullptr) {
      return false;
    }
    return all.says(Named::pipeline_index, name) != nullptr ||
           (all.says(Named::model_file, name) != nullptr && !is_hidden(name) &&
            all.says(Named::job_settings, name) == nullptr &&
            all.says_of_any(Named::log, name) == nullptr &&
            all.says_of_any(Named::by_product, name) == nullptr);
  }

  /// The globs of --include say all that is wanted, and select nothing in a file without keys.
  [[nodiscard]] bool holds_state(const StepFile& file) const {
    return plan_.recipe.transforms.keys.include.empty() &&
           (file.role == StepFile::Role::carried || is_named_as_state(step_, file.name));
  }

  bool holds_state(const Part& part) {
    if (!part.may_hold_weights() || part.kind == PartKind::per_rank) return true;
    if (!could_resume_) return false;
    if (step_.is_needed(name_of(part.name))) return true;
    const auto [known, is_new] = holds_state_.try_emplace(&part);
    if (is_new) {
      const std::shared_ptr<const StateDict> stored = plan_.recipe.source.stored(part).stored;
      known->second = stored && std::ranges::any_of(stored->entries(), [](const Entry& entry) {
                        return !entry.is_tensor || entry.role == EntryRole::optimizer_state;
                      });
    }
    return known->second;
  }

  void add(Code code, std::string_view what, const std::set<std::string>& names) {
    if (names.empty()) return;
    const std::string listed = summarize_names(std::vector(names.begin(), names.end()));
    plan_.warnings.add(make_finding(code, {.message = fmt::format("{}: {}", what, listed)}));
  }

  WritePlan& plan_;
  const Inventory& step_;
  bool could_resume_;
  std::map<std::string, const Part*> parts_;
  std::set<const Part*> written_;
  std::set<std::string> other_copies_;
  std::map<const Part*, bool> holds_state_;
  std::set<std::string> state_;
  std::set<std::string> weights_;
  std::set<std::string> model_files_;
};

}  // namespace

void warn_of_what_stays_behind(WritePlan& plan, const std::set<std::string>& judged) {
  LeftBehind(plan).warn(judged);
}

}  // namespace shardkit
