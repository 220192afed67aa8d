/// Model-parallel pieces and per-rank files are parts of their own, so no check of one part sees
/// that one of them is left from another save. The count of steps that each of them stores shows
/// it.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

class SeriesCounters {
 public:
  /// Call it for each part of the step. It reads the job's counters in a piece or a rank's file.
  void add_part(const Part& part, const PartView& view, const Runtime& runtime);

  /// Adds one `mixed-saves` for each part that has another count than most of its series, or
  /// `uneven-steps` if only its parameters' steps differ.
  void report(Findings& findings) const;

 private:
  using PartsByCount = std::map<int64_t, std::vector<std::string>>;

  std::map<std::string, std::map<std::string, PartsByCount>> counts_;  ///< By series, then by key.
  /// The series that have a piece or a rank 0. The numbers of the others may be no ranks at all.
  std::set<std::string> sure_series_;
};

}  // namespace shardkit
