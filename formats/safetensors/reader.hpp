#pragma once

#include "formats/safetensors/header.hpp"
#include "lib/model/checkpoint.hpp"

namespace shardkit::safetensors {

/// The `__metadata__` of the source, without what describes its sharding.
struct CarriedMetadata final : Carried {
  Metadata metadata;
};

/// Reads files that together hold one state dict, in whole tensors or in DCP's shards.
void read_files(Checkpoint& checkpoint, const std::vector<std::string>& names);

/// The safetensors files of a folder with no index that form one checkpoint, with any that their
/// numbering shows to be missing. Throws if they form several.
[[nodiscard]] std::vector<std::string> files_without_index(const Folder& folder);

}  // namespace shardkit::safetensors
