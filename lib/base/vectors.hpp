/// One program for every processor: loops are compiled for each vector unit, and one is chosen at
/// run time.
///
/// A kernel is a function of plain loops that the compiler can turn into vector code. It takes its
/// arguments by value and throws nothing. It gives the same bits on every unit, since the build
/// fuses no operations and a kernel spells out the order of its sums. Code that names the
/// instructions of one unit stays in files of its own: crc_folding and float16_instructions.
///
/// Highway could choose the unit too, but Debian has no static build of it for the portable
/// program.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace shardkit {

/// The baseline is SSE2 on x86-64 and NEON on ARM. The others include F16C, FMA and PCLMUL.
enum class VectorUnit : std::uint8_t { baseline, avx2, avx512 };

/// The widest unit that the processor has and SHARDKIT_VECTORS allows. Throws Error if that
/// variable names no unit.
[[nodiscard]] VectorUnit vector_unit();

#ifdef __x86_64__
// `flatten` inlines the kernel and all that it calls, so they are compiled for this target too.
template <auto kKernel, class... Args>
[[gnu::target("avx2,fma"), gnu::flatten]] auto run_on_avx2(Args... args) {
  return kKernel(args...);
}

template <auto kKernel, class... Args>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"), gnu::flatten]] auto run_on_avx512(
    Args... args) {
  return kKernel(args...);
}
#endif

template <auto kKernel, class... Args>
auto run_kernel(Args... args) {
#ifdef __x86_64__
  if (vector_unit() == VectorUnit::avx512) return run_on_avx512<kKernel>(args...);
  if (vector_unit() == VectorUnit::avx2) return run_on_avx2<kKernel>(args...);
#endif
  return kKernel(args...);
}

// Sums and extremes that a kernel can take in vectors.

/// Element `i` goes to lane `i % kLanes`, whatever the width of the vectors, so each processor
/// rounds alike. With fewer lanes, compilers unroll the loop over them and fail to vectorise it.
constexpr size_t kLanes = 32;

template <class Number>
using Lanes = std::array<Number, kLanes>;

template <class Number>
[[nodiscard]] Lanes<Number> lanes_of(Number value) {
  Lanes<Number> lanes;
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
template <class Number, class Join>
[[nodiscard]] Number join_lanes(Lanes<Number> lanes, const Join& join) {
#pragma GCC unroll 5
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
    for (size_t lane = 0; lane < half; ++lane) lanes[lane] = join(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

// These two take values, since compilers do not vectorise a choice between references.
inline constexpr auto lesser = [](auto a, auto b) { return b < a ? b : a; };
inline constexpr auto greater = [](auto a, auto b) { return b > a ? b : a; };

[[nodiscard]] inline double sum_of(const Lanes<double>& lanes) {
  return join_lanes(lanes, std::plus());
}

}  // namespace shardkit
