/// Records that are torch.save zips of one tensor or one object, as in DCP.
#pragma once

#include <memory>

#include "lib/copy/copy_plan.hpp"
#include "lib/read/record_parser.hpp"

namespace shardkit::torch_save {

[[nodiscard]] std::unique_ptr<RecordParser> make_record_parser();

/// The bytes that go before and after a tensor's row-major data to make it a record.
[[nodiscard]] Frame frame_tensor(DType dtype, Dims sizes, std::optional<Quantization> quantization,
                                 uint32_t crc);

}  // namespace shardkit::torch_save
