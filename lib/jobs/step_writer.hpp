#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "lib/jobs/conversion.hpp"
#include "lib/jobs/edits.hpp"
#include "lib/jobs/output.hpp"
#include "lib/jobs/steps/fate.hpp"
#include "lib/jobs/steps/parts.hpp"

namespace shardkit {

/// Throws Error if the output would replace a part of the step such as its optimizer's, even one
/// that the job does not read. An earlier export inside the step may be replaced.
void protect_training_state(const Step& step, Output& output);

/// Makes one output, in one commit, of some parts of a step. All calls are collective.
class StepWriter {
 public:
  StepWriter(const Step& step, const std::string& target, const ConvertOptions& options,
             const Runtime& runtime);

  /// Makes the output a run: the step's folder, and a pointer of this name to it. Call it first.
  void put_beneath_pointer(std::string name);

  /// Adds a part that is written anew, as `state_dict` shows it, into `folder` of the output.
  void add(const Part& part, std::shared_ptr<const StateDict> state_dict, const std::string& folder,
           ConvertOptions options);

  /// Adds files that come from no part, under their paths in the output.
  void add_new_files(std::vector<DataFile> files);

  /// From now on, each file of the step that `wanted` accepts and no writer takes is copied.
  void copy_the_rest(std::function<bool(const StepFile&)> wanted);

  void warn(const Findings& warnings);

  ConvertReport write() &&;

 private:
  void plan_the_rest();
  void list_files(const CopyPlan& plan, const std::string& folder);
  void pass_on_warnings_of_parts();
  void copy_and_commit();

  const Step& step_;
  const ConvertOptions& options_;
  std::string target_;
  std::unique_ptr<Output> output_;
  StepFate fate_;
  Edits edits_;
  std::string pointer_file_;
  std::string step_prefix_;  ///< Where the step lies in the output: nothing, or a name and a slash.
  std::deque<Conversion> conversions_;
  std::vector<const Part*> parts_;  ///< Those of the conversions.
  std::function<bool(const StepFile&)> is_wanted_in_rest_;
  CopyPlan rest_;
  std::vector<OutputFile> files_;  ///< Of the whole output.
  ConvertReport report_;
};

/// Runs `work`, and gives a better reason for what it throws where there is one.
ConvertReport explaining_failures(const Step& step, const std::function<ConvertReport()>& work);

}  // namespace shardkit
