/// The files beside a checkpoint's own, such as a config or a tokenizer.
#pragma once

#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// The files of one kind at any depth beneath an origin, with their names relative to it. None if
/// the origin is a single file.
[[nodiscard]] std::vector<DataFile> list_files(const Origin& origin, FileKind kind);

/// The side files of every origin.
[[nodiscard]] std::vector<DataFile> list_side_files(const StateDict& state_dict);

}  // namespace shardkit
