#pragma once

#include <string>

#include "lib/state_dict/builder.hpp"

namespace shardkit::dcp {

constexpr const char* kIndexName = ".metadata";

/// Whether a file of this name is an index or a data file of DCP.
[[nodiscard]] bool is_own_file(const std::string& name);

/// Reads the origin's folder: its `.metadata`, or else its `__N.metadata` files.
void read_folder(StateDictBuilder& builder, int threads);

}  // namespace shardkit::dcp
