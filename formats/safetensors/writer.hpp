#pragma once

#include <string>
#include <vector>

#include "lib/format/write_job.hpp"

namespace shardkit::safetensors {

/// The source's tensors. Warns that its objects are left out, and throws Error if safetensors
/// cannot hold one of the tensors, or there is none.
[[nodiscard]] std::vector<const Entry*> writable_tensors(const WriteJob& job);

/// What the tensor takes in the output.
[[nodiscard]] int64_t written_bytes(const WriteJob& job, const Entry& entry);

/// Adds to `plan` a file of whole tensors.
void add_file(CopyPlan& plan, const WriteJob& job, std::string name,
              std::vector<const Entry*> tensors);

}  // namespace shardkit::safetensors
