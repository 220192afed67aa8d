/// The one answer to "what is this file?". A step is listed once, each of its files gets a role and
/// the reason for it, and the files make parts. Every job is handed the result.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/format/frameworks.hpp"
#include "lib/inventory/location.hpp"

namespace shardkit {

class Joiner;

enum class PartRole : std::uint8_t {
  weights,  ///< It may hold the model's weights, and perhaps more.
  optimizer,
  training_state,  ///< A scheduler, random states or the like.
  /// It lies inside, or loose around, the part with the weights, and no profile knows it.
  further,
};

enum class PartKind : std::uint8_t {
  ordinary,
  piece,     ///< One of several that together are a model.
  per_rank,  ///< One rank's own file.
};

/// One set of files in one format. All names here are relative to the step's folder.
struct Part {
  /// The name of its folder or its one file; "." for the part in the step's own folder.
  std::string name;
  /// What the names of its files start with: nothing, or its folder and a slash.
  std::string prefix;
  Location location;
  std::vector<std::string> files;
  int64_t bytes = 0;
  PartRole role = PartRole::weights;
  PartKind kind = PartKind::ordinary;
  /// A part of one file is known by that file's first bytes, and is read only when it is needed.
  bool is_one_file = false;
  std::string format;
  std::optional<int> world_size;                ///< Known if its index has been read and tells it.
  std::shared_ptr<const StateDict> state_dict;  ///< Null unless the index was read and kept.
  std::optional<std::string> refusal;  ///< Why it cannot be read, if that is known already.
  /// Only the part that is made by joining has these. Its `files` are those of its pieces.
  const Joiner* joiner = nullptr;
  std::vector<const Part*> pieces = {};

  /// Whether the part's files fit only a job with the number of ranks that saved them.
  [[nodiscard]] bool is_locked_to_ranks() const {
    return location.format->traits().is_locked_to_ranks;
  }
  [[nodiscard]] bool may_hold_weights() const {
    return role == PartRole::weights || role == PartRole::further;
  }
  /// What a message calls it.
  [[nodiscard]] const std::string& label() const {
    return name == "." && !files.empty() ? files[0] : name;
  }
};

struct StepFile {
  enum class Role : std::uint8_t {
    side,     ///< A config, a tokenizer or the like.
    in_part,  ///< The index or the data of `part`.
    carried,  ///< It is of `part`, but holds one rank's own state and no entries.
    spare,    ///< It lies with `part` and has the name of weights, but the part does not load it.
    other_save,  ///< It lies with `part`, and is of another save in the same folder.
    unread,      ///< It may hold weights, and is in no part.
  };

  std::string name;
  int64_t size = 0;
  Role role = Role::side;
  std::string part;    ///< The name of the part that it belongs with, if there is one.
  std::string reason;  ///< For people: why it has its role.

  [[nodiscard]] bool is_loaded_with_part() const {
    return role == Role::in_part || role == Role::carried;
  }
};

struct Inventory {
  std::string path;
  /// Where the checkpoint was found: at its outermost part if it has just one, and else `path`.
  std::string found_at;
  Folder folder;
  bool is_one_file = false;
  std::optional<RunAround> run;
  std::vector<const Profile*> profiles;  ///< Those that recognise the step, the best first.
  std::vector<Part> parts;               ///< A lone outermost one first, then in natural order.
  std::vector<StepFile> files;           ///< At any depth, in the order of their names.
  std::vector<std::string> empty_folders;
  std::vector<std::string> broken_links;  ///< The links to nothing that no part's index names.
  /// The links out of the step to logs or data sets, whose files are not listed.
  std::vector<std::string> unlisted_links;
  /// An `unread` warning for all that may hold weights and was not read, also around the step.
  std::vector<Finding> unread;
  /// Set if a mark in the step says that its writer has not ended.
  std::optional<Finding> cut_short;
  /// Set if a file could not be read, so that its role is only what its name suggests.
  std::optional<std::string> failed_read;

  [[nodiscard]] bool is_found_at(const Part& part) const { return part.location.path == found_at; }
  /// Null if the step has no such file.
  [[nodiscard]] const StepFile* find_file(const std::string& name) const;
  /// A plan file has boxes and owners but no values.
  [[nodiscard]] bool is_plan() const {
    return !parts.empty() && parts[0].state_dict && !parts[0].state_dict->has_data();
  }
  /// The largest among its parts, if any tells its own.
  [[nodiscard]] std::optional<int> world_size() const;

  /// Whether a profile of the step lists a file of this name among its `needs`.
  [[nodiscard]] bool is_needed(std::string_view name) const;

  /// Throws IoError if there was a failed read. A job that speaks for the whole step calls it.
  void require_all_read() const;

  /// Lists the step again. Throws Error if it has gained or lost a file, or if one that was opened
  /// has changed. The job's own `output` may lie in the step, and does not count.
  void require_unchanged(const std::string& output) const;
};

/// The indexes of a few parts are worth keeping, but those of very many would fill the memory.
constexpr size_t kMostPartsKeptOpen = 8;

/// Reads the index of each part that is a folder, to learn which files are its own. The result may
/// have no parts. Throws Error if a folder cannot be listed, if a lone outermost part cannot be
/// read, or if the folder is a run.
[[nodiscard]] Inventory take_inventory(const StepLocation& location, Finder& finder,
                                       const Runtime& runtime);

/// Reads one part's index, and gives its entries their roles.
[[nodiscard]] std::shared_ptr<const StateDict> read_part(const Location& location, PartRole role,
                                                         const Resources& resources);

/// Whether the entry shows that its part holds a model's weights.
[[nodiscard]] bool is_floating_weight(const Entry& entry);

/// Makes a finding about one part say where in the step it lies.
void place_in_step(const Inventory& step, const Part& part, Finding& finding);

/// Runs `work` on one part, and does the same to the damage that it throws.
template <class Work>
auto placing_damage(const Inventory& step, const Part& part, const Work& work) {
  try {
    return work();
  } catch (const DamagedError& error) {
    std::vector<Finding> findings = error.findings();
    for (Finding& finding : findings) place_in_step(step, part, finding);
    throw DamagedError(std::move(findings));
  }
}

/// As summarize_keys(), but with room for all the files of any ordinary step.
[[nodiscard]] std::string summarize_names(std::span<const std::string> names);

}  // namespace shardkit
