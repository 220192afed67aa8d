/// Records that are torch.save zips of one tensor or one object, as in DCP.
#pragma once

#include <memory>
#include <string>

#include "lib/copy/copy_plan.hpp"

namespace shardkit::torch_save {

[[nodiscard]] std::unique_ptr<RecordParser> make_record_parser();

/// What goes around the row-major data of a tensor to make it a record.
[[nodiscard]] Frame frame_tensor(DType dtype, Dims sizes, std::optional<Quantization> quantization,
                                 uint32_t crc);

/// An object's value, much as Python would print it. Throws Fault.
[[nodiscard]] std::string object_repr(const Readable& record, size_t most_bytes);

/// An object's value as JSON text. Throws Fault.
[[nodiscard]] std::string object_json(const Readable& record);

}  // namespace shardkit::torch_save
