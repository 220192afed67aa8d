#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/state_dict/findings.hpp"

namespace shardkit {

/// An option, such as a glob, that found nothing to apply to in one part.
struct UnmatchedOption {
  std::string complaint;  ///< It is the same in every part, and so identifies the option.
  std::string hint = {};  ///< Starts with a semicolon, or is empty.
  bool stops_job = false;
  bool is_exclusion = false;  ///< It is a glob of --exclude.
};

using Unmatched = std::vector<UnmatchedOption>;

/// An option counts as unmatched only if it matched nothing in any part, and is then named once.
class UnmatchedInAll {
 public:
  void add_part(const Unmatched& of_part);
  /// For a part that the job leaves out whole, and in which only --exclude can have its way. Call
  /// it after add_part().
  void add_part_left_out(const Unmatched& of_part);
  /// Adds a finding of that code for each such option. Throws Error for one that stops the job.
  void report(Findings& findings, Code code = Code::unmatched) const;

 private:
  std::optional<Unmatched> in_all_;
};

}  // namespace shardkit
