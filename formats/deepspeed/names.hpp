/// What DeepSpeed calls its files, and what we call their contents.
#pragma once

#include <optional>
#include <string>

#include "lib/state_dict/path.hpp"

namespace shardkit::deepspeed {

struct OptimizerFile {
  bool is_bf16 = false;
  int64_t rank = 0;
  int64_t model_parallel_rank = 0;
};

/// Nothing if it is not the name of an optimizer file.
[[nodiscard]] std::optional<OptimizerFile> parse_optimizer_file(std::string_view name);
[[nodiscard]] bool is_optimizer_file(const std::string& name);
[[nodiscard]] std::string optimizer_file_name(bool is_bf16, int rank);

[[nodiscard]] bool is_model_file(const std::string& name);
/// Under stage 3 each rank has a model file; under the others there is one for all.
[[nodiscard]] std::string model_file_name(bool is_stage_3, int rank);

/// Whether a job writes a file of this name only under tensor, pipeline or expert parallelism.
[[nodiscard]] bool shows_model_parallelism(const std::string& name);

/// Of a parameter's optimizer state, or of its weights if `state` is empty.
[[nodiscard]] NestingPath path_of(const std::string& param, const std::string& state = "");

}  // namespace shardkit::deepspeed
