/// A step is all that a job saved at one time. Its parts are the checkpoints in it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/jobs/steps/location.hpp"
#include "lib/jobs/steps/names.hpp"
#include "shardkit/step.hpp"

namespace shardkit {

enum class PartKind : std::uint8_t {
  ordinary,
  piece,     ///< One of several that together are a model.
  per_rank,  ///< One rank's own state.
};

/// All names here are relative to the step's folder.
struct Part {
  /// Of its folder or its one file; "." for the checkpoint of the step's own folder.
  std::string name;
  /// What the names of its files start with: nothing, or its folder and a slash.
  std::string prefix;
  Location location;
  std::vector<std::string> files;
  int64_t bytes = 0;
  PartKind kind = PartKind::ordinary;
  bool is_main = false;
  /// A part of one file is known by that file's first bytes, and is read only when it is needed.
  bool is_one_file = false;
  /// It is one file, in or beneath the folder of another part.
  bool is_side_file = false;
  std::string format;
  std::optional<int> world_size;  ///< If its index has been read and tells it.
  /// Null if it is read anew for each use.
  std::shared_ptr<const StateDict> state_dict;
  /// Set for the one part that has the weights, if the step's options name a model.
  std::shared_ptr<const StateDict> as_model;
  /// Why it cannot be read, if that is known already.
  std::optional<std::string> refusal;

  /// Its files fit only a job with the number of ranks that saved them.
  [[nodiscard]] bool is_locked_to_ranks() const {
    return location.format != nullptr && location.format->traits().is_locked_to_ranks;
  }
  [[nodiscard]] bool may_hold_weights() const { return is_main || !names_training_state(name); }

  /// What a message calls it.
  [[nodiscard]] const std::string& label() const {
    return name == "." && !files.empty() ? files[0] : name;
  }
};

struct StepFile {
  std::string name;
  int64_t size = 0;
  bool is_in_part = false;
};

/// A file or folder that may hold weights and is in no part.
struct Unread {
  std::string name;
  std::string reason;
  /// False for a folder that could not be listed, and for what lies outside the step's path.
  bool is_among_files = false;
};

struct Step {
  std::string path;
  Folder folder;
  bool is_one_file = false;
  /// The name of the run's pointer, if that led here.
  std::string pointer_file;
  std::vector<Part> parts;      ///< The main one first, then in natural order.
  std::vector<StepFile> files;  ///< At any depth, in the order of their names.
  std::vector<Unread> unread;
  std::vector<std::string> empty_folders;
  OpenOptions options;

  /// Null if it has none.
  [[nodiscard]] const Part* main() const {
    return !parts.empty() && parts[0].is_main ? parts.data() : nullptr;
  }
};

}  // namespace shardkit
