/// The values of a mapping's formulas for one model.
#pragma once

#include <map>
#include <string>

#include "formats/models/mapping.hpp"

namespace shardkit::models {

/// What is known of a model besides its tensors.
struct ModelSettings {
  Json config;
  Json args;  ///< The arguments that its training job saved, or null.
};

/// The index of each axis in a rule's keys.
using Indexes = std::map<std::string, int64_t, std::less<>>;

/// Evaluates a mapping's formulas for one framework, dialect and model, all of which must outlive
/// it. A formula that has no value throws Error, which names the formula's place.
class Scope {
 public:
  Scope(const Mapping& mapping, const Framework& framework, const Dialect& dialect,
        const ModelSettings& settings)
      : mapping_(mapping), framework_(framework), dialect_(dialect), settings_(settings) {}

  [[nodiscard]] int64_t size_of(const std::string& axis);
  [[nodiscard]] bool holds(const std::string& where, const Expression& condition,
                           const Indexes& indexes = {});

  /// Throws Error at the first of the framework's checks that fails.
  void run_checks();

 private:
  Json evaluate(const std::string& where, const Expression& expression, const Indexes& indexes);
  Json look_up(const std::string& name, const Indexes& indexes);
  [[nodiscard]] const Formula& formula_of(const std::string& name) const;

  const Mapping& mapping_;
  const Framework& framework_;
  const Dialect& dialect_;
  const ModelSettings& settings_;
  std::map<std::string, int64_t, std::less<>> sizes_;
  int depth_ = 0;
  int64_t steps_ = 0;
};

}  // namespace shardkit::models
