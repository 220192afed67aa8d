#pragma once

#include "lib/format/write_job.hpp"

namespace shardkit::hugging_face {

/// A model folder: shards, their index, and the source's config and tokenizer files.
[[nodiscard]] CopyPlan plan_folder(const WriteJob& job);

}  // namespace shardkit::hugging_face
