/// What the stages of a comparison of two steps share.
#pragma once

#include "lib/state_dict/findings.hpp"
#include "lib/verdict/compared_step.hpp"

namespace shardkit {

/// One of the two steps, and what has been learnt of it so far.
struct ComparisonSide {
  const ComparedStep& step;
  DifferenceKind kind_if_lone;
  std::vector<const Part*> lone_parts = {};
  std::vector<OtherFile> files = {};
  std::vector<std::string> parts_without_digests = {};
};

struct ComparisonResult {
  DiffReport report;
  Findings warnings;
  /// Clauses that each name something which is not known to be equal, or to differ.
  std::vector<std::string> unproven;

  void warn_of_missing(std::string message);
  void warn_of_further_ranks(std::span<const std::string> files);
  /// Notes that the saved digests of `side` lack these parts or files.
  void add_uncovered(const ComparisonSide& side, std::span<const std::string> names);
};

}  // namespace shardkit
