/// Conversions to and from float16 by the processor's own instructions, which compilers do not use
/// in vectors. They give the bits that float_formats.hpp defines.
///
/// Each function converts as many of the `count` elements as fill its vectors, and returns their
/// number. That is 0 where there are no such instructions. The caller converts the rest.
#pragma once

#include <cstddef>

namespace shardkit {

[[nodiscard]] size_t narrow_float32_to_float16(const char* elements, size_t count, char* out);
[[nodiscard]] size_t narrow_bfloat16_to_float16(const char* elements, size_t count, char* out);
[[nodiscard]] size_t widen_float16_to_float32(const char* elements, size_t count, char* out);

}  // namespace shardkit
