/// Sums and extremes that a kernel can take in vectors.
#pragma once

#include <array>
#include <cstddef>
#include <functional>

namespace shardkit {

/// Element `i` goes to lane `i % kLanes`, whatever the width of the vectors, so each processor
/// rounds alike. With fewer lanes, compilers unroll the loop over them and fail to vectorise it.
constexpr size_t kLanes = 32;

using Lanes = std::array<double, kLanes>;

[[nodiscard]] inline Lanes lanes_of(double value) {
  Lanes lanes;
  lanes.fill(value);
  return lanes;
}

/// Calls `step(i, lane)` for each `i` below `count`.
template <class Step>
void for_each_in_lanes(size_t count, const Step& step) {
  size_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) step(first + lane, lane);
  }
  for (size_t lane = 0; first + lane < count; ++lane) step(first + lane, lane);
}

/// Joins the lanes in pairs, so that the steps need not wait for each other.
template <class Join>
[[nodiscard]] double join_lanes(Lanes lanes, const Join& join) {
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
    for (size_t lane = 0; lane < half; ++lane) lanes[lane] = join(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

// They take values, since compilers do not vectorise a choice between references.
inline double lesser(double a, double b) { return b < a ? b : a; }
inline double greater(double a, double b) { return b > a ? b : a; }

[[nodiscard]] inline double sum_of(const Lanes& lanes) { return join_lanes(lanes, std::plus()); }

}  // namespace shardkit
