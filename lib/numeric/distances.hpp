/// How far two runs of numbers lie apart. Each function takes runs of equal length.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "lib/numeric/dtype.hpp"
#include "shardkit/diff.hpp"

namespace shardkit {

/// `scratch` takes the numbers of a type that has to be decoded first.
[[nodiscard]] double sum_of_squares(DType dtype, std::string_view elements,
                                    std::vector<double>& scratch);

/// Its sums are not finite if any of the numbers is not.
[[nodiscard]] Change change_between(std::span<const double> a, std::span<const double> b);

struct Distances {
  std::int64_t differing = 0;
  /// The largest of each, or -1 if no number differs.
  double absolute = -1;
  double relative = -1;
};

/// For finite numbers. Fills `absolute` with |a - b| and `relative` with |a - b| / |b|, or both
/// with -1 where the numbers count as equal. Without a tolerance, 0 and -0 differ, by 0.
Distances measure_distances(std::span<const double> a, std::span<const double> b,
                            std::optional<Tolerance> tolerance, double* absolute, double* relative);

}  // namespace shardkit
