/// A step is all that a job saved at one time, and its parts are the checkpoints in it: in its own
/// folder, in subfolders, and in single files beside them. The jobs that take a step cover each
/// part.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// An open step. It never changes, so any number of threads may use it at once.
struct Step;

/// `path` may also name one checkpoint, or a run with a pointer to its newest step. The options
/// apply to each part. Throws Error if there is no checkpoint, or a run without a pointer.
[[nodiscard]] std::shared_ptr<const Step> open_step(const std::string& path,
                                                    const OpenOptions& options = {});

struct PartInfo {
  /// Of its folder or its one file, relative to the step; "." for the checkpoint of the step's own
  /// folder.
  std::string name;
  std::string path;
  std::string format;
  std::int64_t bytes = 0;  ///< Of its files.
  /// The step's own checkpoint, or the only one beneath it. It is what open_checkpoint() opens.
  bool is_main = false;
  /// It is one of several model-parallel pieces.
  bool is_piece = false;
};

struct StepInfo {
  std::string path;
  std::vector<PartInfo> parts;  ///< The main one first, if there is one.
  /// The files that may hold weights and are in no part, as `unread` warnings.
  std::vector<Finding> warnings;
};

/// Reads nothing.
[[nodiscard]] StepInfo describe_step(const Step& step);

/// The main part, or else the one that has the selected keys or the model's weights. Throws Error
/// if they are in several parts, such as model-parallel pieces.
[[nodiscard]] std::shared_ptr<const Checkpoint> open_weights(const Step& step);

/// The same, but null where no one part has them.
[[nodiscard]] std::shared_ptr<const Checkpoint> find_weights(const Step& step);

/// The main part of the step at `path` if it has the key, and else the one other part that does.
/// If none does, it is the part with the weights, which can say what it has instead.
[[nodiscard]] std::shared_ptr<const Checkpoint> open_part_with_key(const std::string& path,
                                                                   const std::string& key,
                                                                   const OpenOptions& options = {});

}  // namespace shardkit
