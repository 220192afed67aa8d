/// One program for every processor: loops are compiled for each vector unit, and one is chosen at
/// run time.
///
/// A kernel is a function of plain loops that the compiler can turn into vector code. It takes its
/// arguments by value and throws nothing. It gives the same bits on every unit, since the build
/// fuses no operations and a kernel spells out the order of its sums.
#pragma once

#include <cstdint>

namespace shardkit {

/// The baseline is SSE2 on x86-64 and NEON on ARM.
enum class VectorUnit : std::uint8_t { baseline, avx2, avx512 };

/// The widest that the processor has and SHARDKIT_VECTORS allows. Throws Error if that variable
/// names no unit.
[[nodiscard]] VectorUnit vector_unit();

#ifdef __x86_64__
// `flatten` inlines the kernel and all that it calls, so they are compiled for this target too.
template <auto kKernel, class... Args>
[[gnu::target("avx2"), gnu::flatten]] auto run_on_avx2(Args... args) {
  return kKernel(args...);
}

template <auto kKernel, class... Args>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] auto run_on_avx512(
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

}  // namespace shardkit
