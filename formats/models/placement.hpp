/// Giving each weight of a job its place among the tensors that the output is to have.
#pragma once

#include <optional>
#include <string>

#include "formats/hugging_face/base_model.hpp"
#include "formats/models/accounting.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/wanted_tensors.hpp"

namespace shardkit::models {

/// What is known of the model that a job's weights are to become.
struct TargetModel {
  const hugging_face::BaseModel& base;
  Json config;  ///< The output's.
  std::optional<Architecture> architecture;
  /// Dequantized. Where there are any, they decide the names and shapes.
  std::optional<StateDict> base_weights;
  /// The tensors that a family's rules give. Empty for a model of no family.
  std::vector<NamedTensor> of_family;
  WantedTensors wanted;
  /// The config's vocabulary size, if the job has another.
  std::optional<int64_t> replaced_vocabulary_size;
};

/// The tensors of the output, made of those of `model` and of the modules that only the base has.
/// Throws Error, whose message starts with `subject`, if one is missing or has another shape.
[[nodiscard]] StateDict place_weights(const StateDict& model, const TargetModel& target,
                                      const std::string& subject, Accounts& accounts,
                                      const Runtime& runtime);

}  // namespace shardkit::models
