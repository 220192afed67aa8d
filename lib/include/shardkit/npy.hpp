/// Saving a tensor, or a box of one, for NumPy.
#pragma once

#include <string>

#include "shardkit/reader.hpp"
#include "shardkit/report_file.hpp"

namespace shardkit {

[[nodiscard]] ReportFile claim_npy_file(const std::string& path);

/// Whether NumPy lacks the dtype, so that write_npy() widens its numbers to float32, exactly.
[[nodiscard]] bool npy_widens(DType dtype);

/// Writes `box` as an array of `shape`, which has as many elements.
void write_npy(const Reader& reader, const std::string& key, const Box& box, Shape shape,
               const ReportFile& file);

}  // namespace shardkit
