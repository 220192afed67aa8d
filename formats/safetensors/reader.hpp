#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/common/index_file.hpp"
#include "formats/safetensors/header.hpp"

namespace shardkit::safetensors {

constexpr std::string_view kFormatName = "safetensors";

/// The `__metadata__` of the source, without what describes its sharding.
struct MetadataExtras final : FormatExtras {
  Metadata metadata;
};

/// The rank that wrote a file, if it is named as one of DCP's shards.
[[nodiscard]] std::optional<int> rank_of_shard(const std::string& name);

/// Warns that `file` holds `keys` too, though an index has them read from another file.
void report_overruled(StateDictBuilder& builder, const std::string& file,
                      const std::vector<std::string>& keys);

/// Reads files that together hold one state dict, in whole tensors or in DCP's shards. A key that
/// several hold comes from the one that lists it. Returns those that could be read, but lack some
/// of the keys that are listed for them.
std::vector<const IndexFile*> read_files(StateDictBuilder& builder,
                                         std::span<const IndexFile> files, int threads);

}  // namespace shardkit::safetensors
