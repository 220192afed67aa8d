/// A write as a value: what becomes of each file of the source, and which bytes go where. `plan`
/// and `--dry-run` print it, and run_write() carries it out.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "lib/write/layout_choice.hpp"
#include "lib/write/new_manifests.hpp"
#include "lib/write/recipe.hpp"
#include "shardkit/reshard.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// A part that is written anew. Its copy plan points into it, so it must stay where it is.
struct PartPlan {
  Rewrite rewrite;
  std::string folder;  ///< Where it goes in the output: nothing, or a path and a slash.
  PartView view;
  /// What check_index() found. Its errors concern only the data files, which a layout does not
  /// need.
  Findings of_index;
  PartLayout asked;
  WriteOptions options;  ///< The recipe's, with the layout of `asked`.
  Layout layout;
  Findings warnings;
  std::string resumes;  ///< As WriteReport::resumes.

  // plan_bytes() fills in the rest.
  std::optional<Source> source;
  SavePlan save_plan;
  std::vector<DataFile> side_files;
  std::optional<WriteJob> job;
  CopyPlan copy;
  /// check_sources() has found already that its master weights do not round to its weights.
  bool is_unproven = false;

  [[nodiscard]] const StateDict& state_dict() const { return *view.shown; }
  [[nodiscard]] bool has_optimizer_state() const {
    return std::ranges::count(state_dict().entries(), EntryRole::optimizer_state, &Entry::role) > 0;
  }
  [[nodiscard]] Sharding sharding() const {
    return rewrite.format->traits().writes.value().sharding;
  }
};

struct WritePlan {
  const Recipe& recipe;
  const Runtime& runtime;
  std::optional<int> world_size = {};  ///< What the layout options ask for.
  /// Where the step lies in the output: nothing, or a path and a slash.
  std::string step_folder = {};
  std::deque<PartPlan> parts = {};
  /// The parts in which the key flags leave nothing.
  std::vector<const Part*> emptied = {};
  Findings warnings = {};  ///< The warnings that concern no single part.
  /// False for a target whose files cannot be read before they are committed.
  bool can_hash_output = true;

  // plan_files() fills in the rest.
  std::vector<FileAction> actions = {};
  CopyPlan copies = {};  ///< The files that no part's writer makes.
  std::vector<NewManifest> manifests = {};
  /// The parts of which some file is copied, and that must therefore be checked.
  std::vector<const Part*> copied_parts = {};
  /// The files of the source's run that the output has too, and whose modes bound the new ones.
  std::vector<std::string> run_files = {};
  /// The names of the output that are links, each with what it leads to.
  std::vector<std::pair<std::string, std::string>> links = {};

  [[nodiscard]] const Inventory& step() const { return recipe.source.inventory(); }
};

/// The part as it is stored or, if its file must change along with a part that is planned already,
/// as it then is.
[[nodiscard]] PartView source_of(const WritePlan& plan, const Part& part);

/// What the output has in place of this file of the step, since it describes a part that is written
/// in another form. Null for any other file.
[[nodiscard]] std::shared_ptr<const Readable> new_content_of(const WritePlan& plan,
                                                             const std::string& file);

// A plan is made in three passes, all of which are collective. Each throws Error or DamagedError if
// the write is to be refused.

/// Transforms each part, and gives it its layout. It reads no more than the indexes, and needs no
/// data file to be there. Both arguments must outlive the plan.
[[nodiscard]] WritePlan plan_layouts(const Recipe& recipe, const Runtime& runtime);

/// Settles which bytes of one part go where.
void plan_bytes(const WritePlan& plan, PartPlan& part);

/// Gives every file of the source its action, and warns of what stays behind.
void plan_files(WritePlan& plan);

/// The part of plan_files() that judges the step's files which are left out. Training state is a
/// loss if a job could resume from the output, and other weights get a warning. It passes over the
/// files that a writer or a rule for links has `judged` already.
void warn_of_what_stays_behind(WritePlan& plan, const std::set<std::string>& judged);

/// For a part that plan_bytes() has not seen: its entries with their new boxes and owners. It reads
/// only what the format keeps as its index.
[[nodiscard]] SavePlan plan_boxes(const WritePlan& plan, PartPlan& part);

/// Collective. Runs `copy`, which carries out WritePlan::copies, and checks the copied parts from
/// the bytes that it reads. Throws DamagedError if one is damaged. Warns of those that cannot be
/// read, and of copied JSON that does not parse.
void checking_copies(WritePlan& plan, const std::function<void()>& copy);

/// Collective. What a dry run has in place of checking_copies().
void check_indexes_of_copies(WritePlan& plan);

/// The key actions of all parts.
[[nodiscard]] std::vector<KeyAction> list_key_actions(const WritePlan& plan);

/// Collective. Plans the recipe and, unless it is a dry run, writes and commits the target.
WriteReport run_write(const Recipe& recipe, const std::string& target, const Runtime& runtime);

}  // namespace shardkit
