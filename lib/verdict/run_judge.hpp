/// The verdicts on the steps of a run.
#pragma once

#include <map>
#include <memory>

#include "lib/inventory/checkpoint.hpp"
#include "lib/inventory/run.hpp"
#include "lib/verdict/earlier_steps.hpp"
#include "shardkit/latest.hpp"

namespace shardkit {

struct JudgedStep {
  StepSummary summary;
  std::optional<Inventory> inventory;      ///< Absent if the step could not be opened.
  std::shared_ptr<const KnownStep> known;  ///< Null unless the step is sound by itself.
  std::vector<Finding> warnings;
};

class RunJudge {
 public:
  /// Throws Error if `path` is no folder. The other arguments must outlive the judge.
  RunJudge(const std::string& path, const RunOptions& options, const Runtime& runtime);

  [[nodiscard]] const Folder& folder() const { return folder_; }

  [[nodiscard]] const Runtime& runtime() const { return runtime_; }

  /// As list_run().
  [[nodiscard]] RunListing list();

  /// Throws Error if the entry cannot be opened.
  [[nodiscard]] std::unique_ptr<const Checkpoint> open(const RunEntry& entry) const;

  /// The verdict without regard to any other step. Throws IoError on a failed read.
  [[nodiscard]] JudgedStep judge_alone(const RunEntry& entry, ValidationLevel level) const;

  /// The same, and the step is also held to the sound ones before it in its series.
  [[nodiscard]] JudgedStep judge(const RunSeries& series, size_t position, ValidationLevel level);

  /// Makes the step unsound, or its verdict unknown, if it lacks something that those steps have.
  void hold_to(std::span<const KnownStep* const> earlier, JudgedStep& step) const;

 private:
  /// Whether one of the newest entries has both weights and an optimizer's state.
  [[nodiscard]] bool can_resume(const RunSeries& series);
  /// Null unless the step's index and files show it to be sound by itself.
  const KnownStep* known(const RunEntry& entry);
  [[nodiscard]] bool shows_end_marker(const RunEntry& entry) const;
  /// The nearest two, and the nearest with an optimizer or an end marker if `step` has none.
  std::vector<const KnownStep*> sound_steps_before(const RunSeries& series, size_t position,
                                                   const KnownStep* step);

  const RunOptions& options_;
  const Runtime& runtime_;
  Folder folder_;
  std::map<std::string, std::shared_ptr<const KnownStep>> known_;  ///< By the entry's name.
};

}  // namespace shardkit
