#pragma once

#include <string_view>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// Whether `dtype` is one of float64, float32, float16 and bfloat16.
[[nodiscard]] bool is_castable(DType dtype);

struct CastLosses {
  int64_t overflows = 0;   ///< Finite values that became infinite.
  int64_t underflows = 0;  ///< Non-zero values that became zero.

  CastLosses& operator+=(const CastLosses& other) {
    overflows += other.overflows;
    underflows += other.underflows;
    return *this;
  }
};

/// Converts between two castable types as PyTorch does: through float32, to the nearest even.
CastLosses cast_elements(DType from, std::string_view elements, DType to, char* out);

/// Whether no element is a NaN, and cast_elements() would give the very bits of `cast`. It is
/// quicker than making them.
[[nodiscard]] bool casts_to(DType from, std::string_view elements, DType to, const char* cast);

}  // namespace shardkit
