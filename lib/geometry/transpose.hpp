#pragma once

#include <cstdint>

namespace shardkit {

/// Rows of elements that lie end to end.
template <class Byte>
struct Rows {
  Byte* first = nullptr;
  std::int64_t step_bytes = 0;
};

/// Makes each of the `columns` of `from` a row of `to`. The elements have 1, 2, 4 or 8 bytes.
void transpose(Rows<const char> from, std::int64_t rows, std::int64_t columns, Rows<char> to,
               std::int64_t element_bytes);

}  // namespace shardkit
