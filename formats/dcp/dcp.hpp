/// PyTorch's distributed checkpoint (DCP): a folder with an index, `.metadata`, and data files
/// called `__RANK_N.distcp`. Each chunk is a record in a data file, usually a torch.save zip.
#pragma once

#include <string>

#include "lib/format/format.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::dcp {

constexpr const char* kIndexName = ".metadata";

/// The version of DCP that shardkit writes, and the newest that it knows.
constexpr const char* kVersion = "1.0.0";

/// Whether a file of this name is an index or a data file of DCP.
[[nodiscard]] bool is_own_file(const std::string& name);

/// Reads the origin's folder by its `.metadata`, or else by its `__RANK.metadata` files.
void read_folder(StateDictBuilder& builder, int threads);

/// Plans a DCP folder that PyTorch 2.0 and later can open, with the chunks of the job's save plan.
[[nodiscard]] CopyPlan plan_folder(const WriteJob& job);

/// The length of the uncompressed record that plan_folder() gives a chunk.
[[nodiscard]] int64_t record_bytes(DType dtype, Dims sizes);

}  // namespace shardkit::dcp
