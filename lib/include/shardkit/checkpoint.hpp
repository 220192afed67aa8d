/// Opening a checkpoint, listing it and reading from it.
///
/// Every function of the library throws Error when the work cannot be done, and DamagedError when
/// the checkpoint is the reason. None ever changes a checkpoint that it reads.
///
/// In all of these headers, later releases may add values to an enum, and fields at the end of a
/// struct of options or of a report.

#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkit/error.hpp"
#include "shardkit/resources.hpp"
#include "shardkit/types.hpp"

namespace shardkit {

/// All that a path holds: a step with each of its parts, or one part that was named by itself. Any
/// number of threads may use it at once.
class Checkpoint;

/// The options apply to each part, in this order: `flat_params`, `include` and `exclude`, `copy`,
/// `rename`, and then `model` or `mapping`.
struct OpenOptions {
  /// A file that names the parameters inside FSDP1's flat parameters. They then appear under those
  /// names. reshard() leaves them flat, and pads them for the new ranks.
  std::string flat_params;
  /// Globs of the keys to keep (all, if there are none) and to leave out. `*` crosses dots.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  /// Rules of the form REGEX=TEXT, which replace each match in the keys.
  std::vector<std::string> rename;
  /// The threads that may read the index, and the flag that cancels requests to a remote store.
  /// That flag must outlive the checkpoint.
  Resources resources = {};
  /// The folder of the transformers model that this is a checkpoint of, or its config. Only the
  /// weights are then seen, under that model's names and shapes.
  std::string model = {};
  /// A file of rules, in the place of the built-in ones. Without `model`, the config is the one
  /// beside the checkpoint.
  std::string mapping = {};
  /// The dtype that the model's quantized weights get. The default is the one that its config
  /// names.
  std::optional<DType> dequantize_to = {};
  /// Rules of the form KEY=NEW_KEY, which add a key with the same value. They apply before
  /// `rename`, and KEY may be one that `include` and `exclude` leave out.
  std::vector<std::string> copy = {};
};

/// Lists a local path or an s3:// URL, and reads the indexes there. Given a run, it opens the step
/// that the run's pointer names. A damaged checkpoint opens too, as far as it can be read, so that
/// validate() can say what is wrong with it. Throws Error if the path holds no checkpoint, or
/// several steps and no pointer.
[[nodiscard]] std::shared_ptr<const Checkpoint> open_checkpoint(const std::string& path,
                                                                const OpenOptions& options = {});

/// The path of the step. If a run was opened, the step lies beneath the path that was given.
[[nodiscard]] const std::string& step_path(const Checkpoint& checkpoint);

/// The entries of the part that holds the weights, in its own order. To list another part, open its
/// path. Throws DamagedError if some of the index could not be read.
[[nodiscard]] std::vector<EntryInfo> list_entries(const Checkpoint& checkpoint);

struct ReadReport {
  /// Has an `unchecked` warning if the read left a CRC unchecked. See Reader for the rule.
  std::vector<Finding> warnings;
};

/// Fills `out` with the elements of `box`, row by row, whatever the tensor's sharding. `out` has
/// exactly their size. The key is looked up in the part with the weights, and then in the other
/// parts, of which only one may have it. A Reader is quicker for many boxes.
ReadReport read_box(const Checkpoint& checkpoint, const std::string& key, const Box& box,
                    std::span<std::byte> out, const Resources& resources = {});

}  // namespace shardkit
