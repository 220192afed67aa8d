#pragma once

#include "lib/format/format.hpp"

namespace shardkit::hugging_face {

/// A model folder: the weights, under the names that their library loads, and the model's other
/// files.
[[nodiscard]] CopyPlan plan_folder(const WriteJob& job);

}  // namespace shardkit::hugging_face
