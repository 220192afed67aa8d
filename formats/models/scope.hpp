/// The values of a mapping's formulas for one model.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/models/mapping.hpp"

namespace shardkit::models {

/// What is known of a model besides its tensors.
struct ModelSettings {
  Json config;
  Json args;                      ///< The arguments that its training job saved, or null.
  bool are_args_partial = false;  ///< Their only source is a file that may be cut short.
};

/// A check that has failed, in words.
struct FailedCheck {
  Check::Outcome outcome = Check::Outcome::refusal;
  std::string facts;  ///< The values that made it fail, and its reason.
};

/// The index of each axis in a rule's keys.
using Indexes = std::map<std::string, int64_t, std::less<>>;

/// Evaluates a mapping's formulas for one framework, dialect and model, all of which must outlive
/// it. A formula that has no value throws Error, which names the formula's place.
class Scope {
 public:
  Scope(const Mapping& mapping, const Framework& framework, const Dialect& dialect,
        const ModelSettings& settings);

  [[nodiscard]] int64_t size_of(const std::string& axis);
  [[nodiscard]] bool holds(const std::string& where, const Expression& condition,
                           const Indexes& indexes = {});

  [[nodiscard]] Json value_of(const std::string& where, const Expression& expression) {
    return evaluate(where, expression, {});
  }

  [[nodiscard]] bool applies(const Check& check);
  [[nodiscard]] std::optional<FailedCheck> run_check(const Check& check);
  /// Throws Error at the first of the framework's checks that refuses the model. Returns the
  /// others that fail.
  std::vector<FailedCheck> run_checks();

 private:
  /// A setting, a member of the config or a size that a formula has read.
  struct Input {
    std::string name;
    Json value;
  };

  std::vector<std::string> describe_inputs(const std::string& where, const Expression& formula);
  Json evaluate(const std::string& where, const Expression& expression, const Indexes& indexes);
  Json look_up(const std::string& name, bool takes_defaults, const Indexes& indexes);
  Json look_up_member(const std::string& name, const Formula& condition, const Indexes& indexes);
  Json noted(const std::string& name, Json value);
  std::string describe(const std::string& where, const Expression& formula, const Json& value);
  Json for_each_index(const std::string& axis, const Formula& condition);
  [[nodiscard]] const Formula& formula_of(const std::string& name) const;

  const Mapping& mapping_;
  const Framework& framework_;
  const Dialect& dialect_;
  const ModelSettings& settings_;
  Json config_with_defaults_;
  std::optional<std::vector<Input>> inputs_;  ///< Set while a failed check is put into words.
  std::map<std::string, int64_t, std::less<>> sizes_;
  bool is_in_list_ = false;
  int depth_ = 0;
  int64_t steps_ = 0;
};

}  // namespace shardkit::models
