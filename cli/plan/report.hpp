#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "cli/console.hpp"
#include "formats/planning.hpp"
#include "lib/model/sharding.hpp"
#include "lib/plan/load_plan.hpp"

namespace shardkit::cli {

/// What each rank writes under a plan, or all the items of one, and what a load then costs.
class PlanReport {
 public:
  PlanReport(const Checkpoint& checkpoint, const Layout& layout, const SavePlan& plan,
             std::optional<int> rank);
  [[nodiscard]] nlohmann::ordered_json document() const;
  void print(Console& console) const;

 private:
  template <class Visit>
  void for_each_write(const Visit& visit) const {
    for (const Entry& entry : plan_.entries) {
      for (size_t i = 0; i < entry.chunks.size(); ++i) {
        if (entry.chunks[i].rank == rank_) visit(entry, entry.boxes[i]);
      }
    }
  }

  template <class Visit>
  void for_each_read(const Visit& visit) const {
    for (const EntryReads& of_entry : reads_.entries) {
      for (const ReadItem& read : of_entry.reads) {
        visit(ChunkRef{of_entry.stored, read.stored}, read.region);
      }
    }
  }

  /// Neighbouring ranks that look alike share a row.
  void print_ranks(Console& console) const;
  void print_items(Console& console) const;

  const SavePlan& plan_;
  std::optional<int> rank_;
  std::vector<RankLoad> loads_;
  LoadCost cost_;
  LoadPlan reads_;
};

}  // namespace shardkit::cli
