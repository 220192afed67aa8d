/// Checking whether a checkpoint is sound.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// Each level includes those before it.
enum class ValidationLevel : std::uint8_t {
  metadata,  ///< The index and the sizes of the files.
  headers,   ///< The header of each record.
  deep,      ///< Every byte, against its CRC and its replicas.
  finite,    ///< Every value, for NaN and infinity.
};

struct ValidateOptions {
  ValidationLevel level = ValidationLevel::deep;
  /// If set, also checks that the checkpoint would load where this one loads, and has its parts.
  const Checkpoint* against = nullptr;
  /// With `against`: a missing key or part is only a warning.
  bool allow_partial = false;
  /// A warning also makes the report not ok.
  bool strict = false;
  /// The codes of warnings to leave out. Errors stay.
  std::vector<std::string> ignore = {};
  /// If a team is set, its members share the work, and the leader's report is the whole one.
  Team* team = nullptr;
};

struct ValidationReport {
  bool ok = true;                 ///< No finding is an error, or a warning under `strict`.
  std::vector<Finding> findings;  ///< Errors first; see kListedPerCode.
  std::map<std::string, std::int64_t>
      totals;  ///< The number of findings of each code, listed or not.

  std::string step;  ///< The path that the findings' files are relative to.
  /// Where the checkpoint was found: the step, or the one part that all else in the step lies in or
  /// around.
  std::string path;
  std::int64_t part_count = 0;  ///< The parts that were read.
  std::int64_t key_count = 0;   ///< The keys of all those parts.
  bool has_data = true;         ///< A plan has boxes and owners but no values.
};

/// Checks each part, and the step as a whole. Damage is reported, not thrown. Throws Error if the
/// checkpoint could not be judged.
[[nodiscard]] ValidationReport validate(const Checkpoint& checkpoint,
                                        const ValidateOptions& options = {},
                                        const Resources& resources = {});

}  // namespace shardkit
