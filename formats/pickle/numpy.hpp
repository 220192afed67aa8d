/// How NumPy spells its scalars and arrays in a pickle.
#pragma once

#include <optional>
#include <string>

#include "formats/pickle/value.hpp"
#include "shardkit/types.hpp"

namespace shardkit::pickle {

/// A scalar or an array of numbers or bools.
struct NumpyValue {
  bool is_scalar = false;
  DType dtype = DType::uint8;
  Shape shape;
  Shape strides;  ///< In elements.
  bool is_big_endian = false;
  Value data;

  /// The size that `data` must have, given the dtype and the shape.
  [[nodiscard]] int64_t data_bytes() const;
  /// The elements in this machine's byte order; nothing if `data` has the wrong size.
  [[nodiscard]] std::optional<std::string> elements() const;
};

/// Recognises a NumPy scalar or array, without looking at its data. Returns nothing for any other
/// value, a malformed one included.
[[nodiscard]] std::optional<NumpyValue> as_numpy(Value value);

}  // namespace shardkit::pickle
