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

/// An open checkpoint's index. It never changes, so any number of threads may use it at once.
struct StateDict;
using Checkpoint = StateDict;

/// The options apply in this order: `flat_params`, `include` and `exclude`, `copy`, `rename`, and
/// then `model` or `mapping`.
struct OpenOptions {
  /// A file that names the parameters in FSDP1's flat ones, which then appear under those names.
  std::string flat_params;
  /// Globs of the keys to keep (all, if there are none) and to leave out. `*` crosses dots.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  /// Each is REGEX=TEXT.
  std::vector<std::string> rename;
  /// The threads that may read the index, and the way to cancel requests to a remote store. That
  /// flag must outlive the checkpoint.
  Resources resources = {};
  /// The folder of the transformers model that this is a checkpoint of, or its config. Only the
  /// weights are then seen, under that model's names and shapes.
  std::string model = {};
  /// A file of rules, in the place of the built-in ones. Without `model`, the config is the one
  /// beside the checkpoint.
  std::string mapping = {};
  /// What the model's quantized weights are seen as; if unset, the dtype that its config names.
  std::optional<DType> dequantize_to = {};
  /// Each is KEY=NEW_KEY, and adds a key with the same value. It comes before `rename`, and KEY
  /// need not be among those that are kept.
  std::vector<std::string> copy = {};
};

/// Reads the index at a local path or an s3:// URL, in any supported format. A damaged checkpoint
/// opens too, as far as it can be read, so that validate() can say what is wrong with it. Of a step
/// this is the main part, and one without a main part throws Error; see open_step().
[[nodiscard]] std::shared_ptr<const Checkpoint> open_checkpoint(const std::string& path,
                                                                const OpenOptions& options = {});

/// In the checkpoint's own order. Throws DamagedError if a part of the index could not be read.
[[nodiscard]] std::vector<EntryInfo> list_entries(const Checkpoint& checkpoint);

/// Fills `out` with the elements of `box`, row by row, whatever the tensor's sharding. `out` has
/// exactly their size. CRCs cover whole records, so only a read of the whole tensor checks them
/// all, unless it is a small part of large records. Resources::warn is told of any that were left
/// unchecked. See Reader for the rule; it is also quicker for many boxes.
void read_box(const Checkpoint& checkpoint, const std::string& key, const Box& box,
              std::span<std::byte> out, const Resources& resources = {});

}  // namespace shardkit
