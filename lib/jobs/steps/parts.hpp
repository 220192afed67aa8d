/// Opening a step, and the parts in it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/jobs/steps/step.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {

/// Throws Error if the step has no part.
[[nodiscard]] Step open_step_at(const StepLocation& location, const OpenOptions& options,
                                const Runtime& runtime);

/// Applies the model that the step's options name to the part that has the weights.
void see_as_model(Step& step, const Runtime& runtime);

/// A part's index, or why there is none.
struct OpenPart {
  std::shared_ptr<const StateDict> stored;    ///< Null if it cannot be read.
  std::shared_ptr<const StateDict> selected;  ///< As the step's options show it.
  std::string refusal;
};

/// Leaves OpenPart::selected null.
[[nodiscard]] OpenPart read_part(const Step& step, const Part& part, const Runtime& runtime);

/// Throws Error only if the step's options cannot be applied.
[[nodiscard]] OpenPart open_part(const Step& step, const Part& part, const Runtime& runtime);

/// Whether any part that is kept open has FSDP1's flat parameters.
[[nodiscard]] bool has_flat_parameters(const Step& step);

/// Whether it has no keys, or tensors of which none has any data.
[[nodiscard]] bool holds_no_data(const StateDict& state_dict);

/// The warning for each of Step::unread.
[[nodiscard]] std::vector<Finding> unread_warnings(const Step& step);

/// A name in the step as findings give it: relative to the main part, if there is one.
[[nodiscard]] std::string as_reported(const Step& step, const std::string& name);

/// Makes a finding about one part say where in the step it lies.
void place_in_step(const Step& step, const Part& part, Finding& finding);

/// An option counts as unmatched only if it matched nothing in any part, and is then named once.
class UnmatchedOptions {
 public:
  /// Takes the `unmatched` warnings out of one part's findings.
  void take_from(Findings& findings);
  void add_to(Findings& findings) const;

 private:
  std::optional<std::vector<Finding>> in_all_;
};

}  // namespace shardkit
