#pragma once

#include <span>
#include <string>

#include "formats/dcp/index.hpp"
#include "lib/copy/copy_plan.hpp"

namespace shardkit::dcp {

/// Each of its boxes has a slot of the plan, whose file is that of the box's rank.
struct IndexedEntry {
  const Entry* source = nullptr;
  BoxList boxes;
  DType dtype = DType::uint8;
  size_t first_slot = 0;
};

[[nodiscard]] std::string data_file_name(int rank);

/// A `.metadata` that PyTorch 2.0 and later can open: protocol 2, with each object a plain call of
/// a stock class. `extras` are those of a DCP source, else null.
[[nodiscard]] std::string encode_index(std::span<const IndexedEntry> entries, const CopyPlan& plan,
                                       const CopyResult& result, const IndexExtras* extras);

}  // namespace shardkit::dcp
