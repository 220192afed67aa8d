/// Which modules and parameters PEFT adapts under a config.
#pragma once

#include <optional>

#include "formats/models/lora/adapter_config.hpp"

namespace shardkit::models {

/// Names are those of AdapterConfig. One thread at a time may use an object.
class AdapterTargets {
 public:
  /// `config` must outlive the object.
  explicit AdapterTargets(const AdapterConfig& config);

  /// Whether the config surely gives factors to a module of this name, if the model has one.
  [[nodiscard]] bool has_module(const std::string& module) const;
  /// Whether PEFT would surely pass over factors for this module. Both functions are false where
  /// the answer depends on the model or on PEFT's version.
  [[nodiscard]] bool lacks_module(const std::string& module) const;
  /// Whether `target_parameters` names the tensor.
  [[nodiscard]] bool has_parameter(const std::string& tensor) const;

 private:
  /// A setting that is a list of the ends of names, or a regular expression for whole names.
  class Names {
   public:
    explicit Names(const Json& setting);
    /// Nothing if the setting cannot be applied here.
    [[nodiscard]] std::optional<bool> has(const std::string& name) const;

   private:
    std::vector<std::string> ends_;
    std::shared_ptr<RenameRule> pattern_;
    bool is_known_ = true;
  };

  [[nodiscard]] std::optional<bool> is_in_chosen_layer(const std::string& module) const;

  const AdapterConfig& config_;
  Names modules_;
  Names excluded_;
  Names parameters_;
};

}  // namespace shardkit::models
