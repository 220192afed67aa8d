/// The transform of --rename. PCRE2 matches its rules, because it has lookarounds and
/// back-references, which RE2 lacks, and because it lets its steps be counted, which std::regex
/// does not.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "lib/state_dict/state_dict.hpp"
#include "lib/transform/unmatched.hpp"

namespace shardkit {

/// A name that no real key has, to learn what a rule does to any name.
inline constexpr const char* kNoOnesName = "?";

/// One `REGEX=TEXT`, where REGEX has PCRE2's syntax. TEXT names a group by its number or its name,
/// as `$1`, `${1}`, `\1` or `\g<1>`. The time and memory of a rule are bounded, whatever the regex.
class RenameRule {
 public:
  /// Throws Error if the rule is malformed, or if TEXT names a group that REGEX lacks.
  explicit RenameRule(const std::string& rule);
  ~RenameRule();

  /// Returns `name` with every match replaced. Throws Error if the regex backtracks too much.
  [[nodiscard]] std::string apply(const std::string& name);

 private:
  class Substitution;

  std::unique_ptr<Substitution> substitution_;
};

/// Applies each `REGEX=TEXT` in turn to every key and nesting path. Throws if two keys would meet.
[[nodiscard]] StateDict rename_entries(const StateDict& source, std::span<const std::string> rules,
                                       Unmatched& unmatched);

/// The UnmatchedOption::complaint of a rule that changes nothing.
[[nodiscard]] std::string complaint_of_unused_rule(const std::string& rule);

/// A path for `key`: the old path steps that it still begins and ends with, and one new step for
/// what lies between them.
[[nodiscard]] NestingPath keep_ends_of_path(std::span<const PathStep> old_steps,
                                            const std::string& key);

}  // namespace shardkit
