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
};

using Unmatched = std::vector<UnmatchedOption>;

/// An option counts as unmatched only if it matched nothing in any part, and is then named once.
class UnmatchedInAll {
 public:
  void add_part(const Unmatched& of_part);
  /// Warns of each such option. Throws Error for one that stops the job.
  void report(Findings& findings) const;

 private:
  std::optional<Unmatched> in_all_;
};

}  // namespace shardkit
