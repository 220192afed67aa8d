/// The files beside a checkpoint's own, such as a config or a tokenizer.
#pragma once

#include <functional>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Every side file, at any depth, with its name relative to the checkpoint.
[[nodiscard]] std::vector<DataFile> list_side_files(const Checkpoint& checkpoint);

/// The same for the files that `wanted` accepts. None if the checkpoint is a single file.
[[nodiscard]] std::vector<DataFile> list_files(
    const Checkpoint& checkpoint, const std::function<bool(const std::string& name)>& wanted);

}  // namespace shardkit
