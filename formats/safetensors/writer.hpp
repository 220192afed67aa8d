#pragma once

#include "formats/common/write_job.hpp"

namespace shardkit::safetensors {

/// One file of whole tensors.
[[nodiscard]] CopyPlan plan_file(const WriteJob& job);

/// A Hugging Face model folder: shards, their index, and the source's config and tokenizer files.
[[nodiscard]] CopyPlan plan_hugging_face(const WriteJob& job, int64_t max_shard_bytes);

}  // namespace shardkit::safetensors
