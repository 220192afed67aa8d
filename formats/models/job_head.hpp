/// The head that a job has trained. A job that puts a classifier on a language model keeps the
/// base's class in its config, and may not have saved a config at all.
#pragma once

#include <optional>
#include <string>

#include "formats/hugging_face/base_model.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

struct OtherHead {
  /// It names the class that has the head, and counts the head's labels.
  Json config;
  /// Other classes have the very same tensors, so the output must not claim to be of this one.
  bool is_one_of_several = false;
  std::string message;  ///< What has changed in the config, and why.
};

/// Nothing if the config has the head of `model`, or if no class of its model_type has. `job` is
/// `model` itself, or the adapter that was merged into it.
[[nodiscard]] std::optional<OtherHead> find_other_head(const StateDict& model, const StateDict& job,
                                                       const hugging_face::BaseModel& base);

/// `merged` without the heads that came from its base, and that the class of `config` lacks.
[[nodiscard]] StateDict without_heads_of_base(const StateDict& merged, const StateDict& adapter,
                                              const Json& config);

}  // namespace shardkit::models
