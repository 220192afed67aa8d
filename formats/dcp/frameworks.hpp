/// What an index tells of the software that wrote it, and of the software that can read it.
#pragma once

#include "formats/dcp/index.hpp"

namespace shardkit::dcp {

/// Megatron's hashes of the data files, which no longer match after a rewrite.
constexpr const char* kChecksumManifest = "integrity.json";

/// The version of the format that we write, and the newest that we know.
constexpr const char* kVersion = "1.0.0";

[[nodiscard]] std::optional<std::string> guess_writer(const StateDictBuilder& builder,
                                                      const IndexExtras& extras);

/// Warns of what will keep some version of Python, PyTorch or Megatron from loading it.
void report_compatibility(StateDictBuilder& builder, const IndexExtras& extras);

}  // namespace shardkit::dcp
