#pragma once

#include <span>
#include <string>

#include "formats/dcp/index.hpp"

namespace shardkit::dcp {

struct IndexedEntry {
  const Entry* source = nullptr;
  const Entry* planned = nullptr;  ///< Its boxes and their owners.
  DType dtype = DType::uint8;
  size_t first_record = 0;
};

[[nodiscard]] std::string data_file_name(int rank);

/// A `.metadata` that PyTorch 2.0 and later can open: protocol 2, with each object a plain call of
/// a stock class. `extras` are those of a DCP source, else null.
[[nodiscard]] std::string encode_index(std::span<const IndexedEntry> entries,
                                       std::span<const ByteRange> records, bool compressed,
                                       const IndexExtras* extras);

}  // namespace shardkit::dcp
