/// Tied weights. A job may save one under several names, and a model's folder has it under one.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/models/accounting.hpp"
#include "formats/models/architecture.hpp"

namespace shardkit::models {

class Ties {
 public:
  /// Both arguments must outlive the object.
  Ties(const Json& config, const std::optional<Architecture>& architecture)
      : config_(config), architecture_(architecture) {}

  /// Nothing unless the config ties this tensor to another. Empty if it is not known to which.
  [[nodiscard]] std::optional<std::string> original_of(const std::string& name) const;

  /// Whether the config names another class than the one whose ties are known. It may lack the
  /// original of a tie, as the decoder of an encoder-decoder model does.
  [[nodiscard]] bool are_of_another_class() const;

  /// `model` without the copies. One that stands in for its original takes that name. Throws Error
  /// if a tied weight equals no other. `is_wanted` tells the names that the output is to have.
  [[nodiscard]] StateDict without_copies(const StateDict& model,
                                         const std::function<bool(const std::string&)>& is_wanted,
                                         Accounts& accounts, const Runtime& runtime) const;

 private:
  const Json& config_;
  const std::optional<Architecture>& architecture_;
};

}  // namespace shardkit::models
