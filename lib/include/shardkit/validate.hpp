/// Is a checkpoint sound?
#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"
#include "shardkit/step.hpp"
#include "shardkit/team.hpp"

namespace shardkit {

/// Each level includes those before it.
enum class ValidationLevel : std::uint8_t {
  metadata,  ///< The index and the sizes of the files.
  headers,   ///< The header of each record.
  deep,      ///< Every byte, against its CRC and its replicas.
  finite,    ///< Every value, for NaN and infinity.
};

struct ValidateOptions {
  ValidationLevel level = ValidationLevel::headers;
  /// If set, also checks that the checkpoint would load where this one loads.
  const Checkpoint* against = nullptr;
  /// With `against`: a missing key is only a warning.
  bool allow_partial = false;
  /// A warning also makes the report not ok.
  bool strict = false;
  /// The codes of warnings to leave out. Errors stay.
  std::vector<std::string> ignore = {};
  /// If set, its members share the work, and the leader's report is the whole one.
  Team* team = nullptr;
};

struct ValidationReport {
  bool ok = true;                 ///< No finding is an error, or a warning under `strict`.
  std::vector<Finding> findings;  ///< Errors first; at most 100 of each code.
  std::map<std::string, std::int64_t> totals;  ///< By code, listed or not.
};

/// Damage is reported, not thrown. Throws Error if the checkpoint could not be judged. The report
/// also covers the other parts beneath the checkpoint's folder.
[[nodiscard]] ValidationReport validate(const Checkpoint& checkpoint,
                                        const ValidateOptions& options = {},
                                        const Resources& resources = {});

struct StepValidation : ValidationReport {
  /// What the findings' files are relative to: the main part if there is one, else the step.
  std::string path;
  std::int64_t part_count = 0;  ///< Of the parts that were read.
  std::int64_t key_count = 0;   ///< In all of them.
  bool has_data = true;         ///< A plan has boxes and owners but no values.
};

/// As validate(), for each part. If `reference` is not null, it takes the place of
/// ValidateOptions::against, and each of its parts must be there too.
[[nodiscard]] StepValidation validate_step(const Step& step, const Step* reference,
                                           const ValidateOptions& options = {},
                                           const Resources& resources = {});

}  // namespace shardkit
