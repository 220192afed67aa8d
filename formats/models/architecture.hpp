/// What transformers knows of the class that a config names.
#pragma once

#include "lib/base/json.hpp"

namespace shardkit::models {

/// Empty if the config has none.
[[nodiscard]] std::string model_type_of(const Json& config);

/// The config, with transformers' default for each setting that it leaves out and that we know.
[[nodiscard]] Json with_defaults(const Json& config);

/// All names here are those that the model has in memory.
class Architecture {
 public:
  /// Nothing if transformers has no such model_type, or if the config names code of its own.
  [[nodiscard]] static std::optional<Architecture> of(const Json& config);

  /// The attribute that holds the model's body, such as "model" or "bert". from_pretrained adds or
  /// removes it as it loads.
  [[nodiscard]] const std::string& body_prefix() const { return body_prefix_; }
  /// Whether the class is known to have a tensor of this name, with any numbers. Some settings add
  /// further tensors, so a false answer proves nothing by itself.
  [[nodiscard]] bool has_tensor(std::string_view name) const;
  /// Whether the class is known to have no module of this dotted name, so that it never loads what
  /// lies beneath. It is false for a class whose head we do not know.
  [[nodiscard]] bool lacks_module(std::string_view name) const;
  /// The tensor that this one is tied to under the config. save_pretrained writes only that one.
  [[nodiscard]] std::optional<std::string> tied_to(std::string_view name) const;

 private:
  std::string body_prefix_;
};

}  // namespace shardkit::models
