/// What a writer does with the files of a step that it does not read as its source.
#pragma once

#include <set>
#include <span>
#include <string>

#include "lib/copy/copy_plan.hpp"
#include "lib/jobs/steps/step.hpp"
#include "lib/state_dict/findings.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// The parts that a job writes anew, and the files that it copies. The rest stays behind.
class StepFate {
 public:
  explicit StepFate(const Step& step) : step_(step) {}

  /// `plan` writes `part`, and takes some other files along.
  void add_written(const Part& part, const CopyPlan& plan);
  /// `plan` only copies files.
  void add_copied(const CopyPlan& plan);

  /// Whether the file has been written or copied, or is replaced by what is.
  [[nodiscard]] bool is_taken(const StepFile& file) const;

  /// Collective. Throws DamagedError if a part that is copied is damaged. Returns the warnings of
  /// those that cannot be read, and of copied JSON that does not parse.
  [[nodiscard]] Findings check_copied_parts(ValidationLevel level, const Runtime& runtime) const;

  /// Names all that stays behind.
  void warn_of_the_rest(Findings& warnings) const;

 private:
  [[nodiscard]] bool is_copied(const std::string& name) const;

  const Step& step_;
  std::set<const Part*> written_;
  std::set<std::string> replaced_;
  std::set<std::string, std::less<>> copied_paths_;
};

}  // namespace shardkit
