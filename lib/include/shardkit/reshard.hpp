/// Writing a checkpoint anew: for other ranks, in another format, or as the mean of several.
///
/// Each writer checks every record that it reads, and every part that it copies. Its target appears
/// whole and synced, or is left as it was. A source that gains or loses a file meanwhile is an
/// Error. A program that may meet a file size limit should ignore SIGXFSZ.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/plan.hpp"

namespace shardkit {

struct FormatInfo {
  std::string name;   ///< Stable; what WriteOptions::format takes.
  std::string title;  ///< For people.
  /// True if any checkpoint can be converted to this format.
  bool is_target = false;
  /// For a target: a sentence for people on what its output is.
  std::string description;
  /// True for a training framework, for which "NAME:DIALECT" chooses among the ways in which it
  /// saves.
  bool has_dialects = false;
};

[[nodiscard]] std::vector<FormatInfo> list_formats();

struct PlannedFile {
  std::string name;
  std::int64_t planned_bytes = 0;  ///< Before any compression.
  /// True for an index whose size is not known until the rest is written. Its `planned_bytes` is 0.
  bool written_last = false;
};

struct MappedKey {
  std::string key;
  std::string made_from;  ///< For people.
};

struct WriteReport {
  /// The format and the ranks are those of the weights, if several parts are written.
  std::string format;
  std::optional<int> world_size;  ///< Absent if the format has no ranks.
  std::int64_t tensors = 0;
  std::int64_t objects = 0;
  std::vector<PlannedFile> files;
  std::int64_t written_bytes = 0;
  std::vector<Finding> warnings;
  /// In a dry run of a model: where each tensor of the output comes from.
  std::vector<MappedKey> mapped = {};
  std::vector<FileAction> actions = {};
  std::vector<KeyAction> key_actions = {};
  /// For people: which jobs resume from the optimizer, if that depends on their parallelism.
  std::string resumes = {};
};

/// Writes what the job would have saved with the new layout: a run's pointer and step, or a step.
/// Each part keeps its format, and the rest is copied. Weights that have no ranks and no optimizer
/// beside them get the format that takes any layout. Throws Error if some files fit only their old
/// ranks and cannot be cut.
WriteReport reshard(const Checkpoint& source, const std::string& target,
                    const WriteOptions& options, const Resources& resources = {});

/// Writes the part with the weights in WriteOptions::format. If that format takes any layout, the
/// other parts come along too, and those that have ranks are converted as well.
WriteReport convert(const Checkpoint& source, const std::string& target,
                    const WriteOptions& options, const Resources& resources = {});

struct AverageOptions {
  /// A weight for each source, or none for equal weights. They are not negative, and are divided by
  /// their sum.
  std::vector<double> weights;
  /// Each source is opened with these.
  OpenOptions open;
  /// Without a format, the output has that of the last source where it can.
  WriteOptions write;
};

/// Writes the weighted mean of the sources' weights and optimizer state, which is summed in float64
/// and rounded once. Integers, counters, objects, dtypes, side files and the layout come from the
/// last source. The steps of one run are taken oldest first, and it is an Error if that would move
/// unequal weights. The sources must have the same keys and shapes. Given a step, it takes the part
/// with the weights.
WriteReport average(const std::vector<std::string>& sources, const std::string& target,
                    const AverageOptions& options = {}, const Resources& resources = {});

}  // namespace shardkit
