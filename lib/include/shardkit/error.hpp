/// How the library reports trouble. It never prints and never exits. docs/findings.md
/// describes each code of a finding.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/types.hpp"

namespace shardkit {

enum class Severity : std::uint8_t {
  error,
  warning,
  note,  ///< It is true of many sound checkpoints, and calls for no action.
};

/// The enumerator's own name, such as "error".
[[nodiscard]] std::string_view to_string(Severity severity);

struct ByteRange {
  std::int64_t offset = 0;
  std::int64_t length = 0;
};

/// Damage in a checkpoint, or something about it that its user should know.
struct Finding {
  Severity severity = Severity::error;
  std::string code;                 ///< Stable, such as "truncated-file".
  std::optional<std::string> key;   ///< The empty string is a valid key.
  std::optional<std::string> file;  ///< Relative to the step.
  std::string message;              ///< For people; the wording may change.
  std::optional<Box> region;        ///< The elements concerned.
  std::optional<ByteRange> bytes;   ///< The bytes of `file` concerned.
};

/// The work could not be done: a bad argument, a failed read or write, an unsupported format.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A read, a write or a listing failed. That says nothing about the checkpoint, and trying again
/// may succeed.
class IoError : public Error {
 public:
  using Error::Error;
};

/// The work was refused because the checkpoint is damaged.
class DamagedError : public Error {
 public:
  /// `findings` holds at least one error.
  explicit DamagedError(std::vector<Finding> findings);

  [[nodiscard]] const std::vector<Finding>& findings() const { return findings_; }

 private:
  std::vector<Finding> findings_;
};

/// A write was refused because its output would lose something. Nothing is left at the target.
class LossError : public Error {
 public:
  /// `losses` is not empty. WriteOptions::allow accepts each by its code.
  explicit LossError(std::vector<Finding> losses);
  [[nodiscard]] const std::vector<Finding>& losses() const { return losses_; }

 private:
  std::vector<Finding> losses_;
};

/// A report lists this many findings of each code and severity, and only counts the rest.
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
  /// False for a warning or a note, and for an error that a checkpoint which loads can also have.
  bool proves_damage = false;
  /// What to do about it. Empty if the finding's message says it all.
  std::string_view next_step;
  /// True for an error that only says that shardkit cannot tell, such as a limit.
  bool is_inconclusive = false;
  /// True for what a writer refuses unless WriteOptions::allow names it. It is then a warning.
  bool is_loss = false;
};

/// Every code of this release.
[[nodiscard]] std::span<const FindingCode> finding_codes();

/// Null if there is no code of that name.
[[nodiscard]] const FindingCode* find_finding_code(std::string_view name);

/// A warning for each of ValidateOptions::ignore that is no code. validate() itself lets these
/// pass, even under `strict`, since a script may name a code that only a later release has.
[[nodiscard]] std::vector<Finding> check_code_names(std::span<const std::string> names);

/// Whether there are errors, and all are inconclusive. The checkpoint may then well be sound.
[[nodiscard]] bool are_inconclusive(std::span<const Finding> findings);

/// Looks up the code of a finding that the library gave. Throws Error if the code is unknown.
[[nodiscard]] const FindingCode& code_of(const Finding& finding);

}  // namespace shardkit
