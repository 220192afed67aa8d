/// Writing a checkpoint anew: in another format, layout or dtype.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/plan.hpp"
#include "shardkit/step.hpp"
#include "shardkit/team.hpp"

namespace shardkit {

struct ConvertOptions {
  /// The name of a target in list_formats(). If empty, the format is the one that reshard() writes,
  /// which may also be named.
  std::string format;
  /// Only for a format that has ranks.
  LayoutOptions layout;
  /// Casts among float64, float32, float16 and bfloat16, rounding as PyTorch does. Scalars stay.
  std::optional<DType> dtype;
  std::optional<int> zstd_level;
  /// For a format that fills one file after another: the most tensor data in a file of several
  /// tensors.
  std::optional<std::int64_t> max_shard_bytes;
  /// A file as for OpenOptions::flat_params. With it, flat parameters stay flat and are padded for
  /// the new world size.
  std::string repad_file;

  /// Plan the output and check the target, but write nothing.
  bool dry_run = false;
  /// Replace a checkpoint at the target, once the new one is complete.
  bool force = false;

  /// Told each warning as soon as it is known, which for most is before the copy starts.
  std::function<void(const Finding&)> on_warning;
  /// If set, its members share the work, and the leader's report is the whole one.
  Team* team = nullptr;

  /// Each is GLOB=JSON, and gives a new value to objects or scalar tensors, which keep their types.
  /// It is an Error if the glob matches no key that is written, or the value is of another kind.
  std::vector<std::string> set = {};
};

struct PlannedFile {
  std::string name;
  std::int64_t planned_bytes = 0;  ///< Before any compression.
  /// It is an index whose size is not known until the rest is written, so `planned_bytes` is 0.
  bool written_last = false;
};

struct MappedKey {
  std::string key;
  std::string made_from;  ///< For people.
};

struct ConvertReport {
  std::string format;
  std::optional<int> world_size;  ///< Nothing if the format has no ranks.
  std::int64_t tensors = 0;
  std::int64_t objects = 0;
  std::vector<PlannedFile> files;
  std::int64_t written_bytes = 0;
  std::vector<Finding> warnings;
  /// In a dry run of a model: where each tensor of the output comes from.
  std::vector<MappedKey> mapped = {};
};

/// Every record that is read is checked, and so is each checkpoint beside `source` that is copied
/// along. What stays behind is named in a warning. `target` appears whole and synced, or
/// is left as it was. A program that may meet a file size limit should ignore SIGXFSZ.
ConvertReport convert(const Checkpoint& source, const std::string& target,
                      const ConvertOptions& options, const Resources& resources = {});

/// convert() of the part that open_weights() gives.
ConvertReport convert_step(const Step& step, const std::string& target,
                           const ConvertOptions& options, const Resources& resources = {});

/// Gives `target` the whole shape of the step, in one commit. Each part that has ranks is written
/// in its own format and the new layout; the rest is checked and copied. ConvertOptions::format
/// must be empty.
ConvertReport reshard_whole_step(const Step& step, const std::string& target,
                                 const ConvertOptions& options, const Resources& resources = {});

}  // namespace shardkit
