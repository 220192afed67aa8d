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

  /// What the dtype and the shape call for.
  [[nodiscard]] int64_t data_bytes() const;
  /// In this machine's byte order. Nothing if `data` is not of the size that it should be.
  [[nodiscard]] std::optional<std::string> elements() const;
};

/// Nothing for any other value, a malformed one included. It does not look at the data.
[[nodiscard]] std::optional<NumpyValue> as_numpy(Value value);

}  // namespace shardkit::pickle
