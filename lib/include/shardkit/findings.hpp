/// What the code of a Finding means. docs/findings.md describes each one.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/error.hpp"

namespace shardkit {

/// A report lists this many findings of each code, and only counts the rest.
inline constexpr std::int64_t kListedPerCode = 100;

/// The least work that can give a finding.
enum class FindingLevel : std::uint8_t {
  opening,   ///< Every job reports it.
  metadata,  ///< This and the next three are the levels of a validation.
  headers,
  deep,
  finite,
  against,  ///< A validation against a reference.
  writing,  ///< Planning a layout, or writing a checkpoint.
  reading,  ///< Reading one tensor, or a box of one.
};

struct FindingCode {
  std::string_view name;
  /// A job may lower an error to a warning, as `allow_partial` does with a missing key.
  Severity severity = Severity::error;
  FindingLevel level = FindingLevel::metadata;
  /// False for a warning, and for an error that a checkpoint which loads can also have.
  bool proves_damage = false;
  /// What to do about it. Empty if the finding's message says it all.
  std::string_view next_step;
};

/// Every code of this release.
[[nodiscard]] std::span<const FindingCode> finding_codes();

/// Null if there is no code of that name.
[[nodiscard]] const FindingCode* find_finding_code(std::string_view name);

/// A warning for each of ValidateOptions::ignore that is no code. validate() itself lets these
/// pass, even under `strict`, since a script may name a code that only a later release has.
[[nodiscard]] std::vector<Finding> check_code_names(std::span<const std::string> names);

/// What is known of the code of a finding that the library gave. Throws Error if its code is
/// unknown.
[[nodiscard]] const FindingCode& code_of(const Finding& finding);

}  // namespace shardkit
