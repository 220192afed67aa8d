#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lib/jobs/steps/step.hpp"
#include "lib/transform/set_values.hpp"

namespace shardkit {

/// The --set and --copy of one job. Each must find its keys in some part that is written anew.
class Edits {
 public:
  /// `step` must outlive this. Throws Error if a rule is malformed.
  Edits(const Step& step, std::span<const std::string> set);

  /// The part's checkpoint with the new values.
  [[nodiscard]] std::shared_ptr<const StateDict> apply(const Part& part,
                                                       std::shared_ptr<const StateDict> state_dict,
                                                       const Runtime& runtime);

  /// Throws Error if a rule has matched nothing.
  void require_all_applied() const;

 private:
  struct Progress {
    SetRule rule;
    bool has_matched = false;
    std::string hint;
  };

  const Step& step_;
  std::vector<Progress> sets_;
  std::vector<std::shared_ptr<const StateDict>> stored_;  ///< Of the parts, if keys are copied.
};

}  // namespace shardkit
