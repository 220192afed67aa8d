/// Which model a step's weights are seen as: that of its own config, that of --model, or both.
#pragma once

#include "formats/hugging_face/base_model.hpp"
#include "formats/models/accounting.hpp"

namespace shardkit::models {

struct ModelChoice {
  hugging_face::BaseModel model;
  /// The base's weights are of another head or size than the step's model, so they must not decide
  /// its names and shapes.
  bool has_other_tensors = false;
};

/// The step's own config wins over that in a folder of --model, and loses to a config that --model
/// names by itself. Reports the settings on which the two disagree. Throws Error if there is no
/// config, or if the two are of different models.
[[nodiscard]] ModelChoice choose_model(const ModelRequest& request, Accounts& accounts);

/// Whether an export without --model may write the keys as they are, since `own` loads them and
/// nothing shows that a job saved them.
[[nodiscard]] bool is_whole_model(const StateDict& selected, const hugging_face::BaseModel& own);

}  // namespace shardkit::models
