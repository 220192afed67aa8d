#include "lib/base/vectors.hpp"

#include <algorithm>
#include <cstdlib>

#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace shardkit {
namespace {

#ifdef __x86_64__
/// Every processor with AVX2 has these too, but a virtual machine may hide them.
bool has_companions_of_avx2() {
  constexpr unsigned kWanted = bit_F16C | bit_FMA | bit_PCLMUL;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid(1, &unused, &unused, &features, &unused) != 0 &&
         (features & kWanted) == kWanted;
}
#endif

VectorUnit widest_of_processor() {
#ifdef __x86_64__
  if (!has_companions_of_avx2()) return VectorUnit::baseline;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return VectorUnit::avx512;
  }
  if (__builtin_cpu_supports("avx2")) return VectorUnit::avx2;
#endif
  return VectorUnit::baseline;
}

VectorUnit widest_allowed() {
  const char* variable = std::getenv("SHARDKIT_VECTORS");
  const std::string_view name = variable != nullptr ? variable : "";
  if (name.empty() || name == "avx512") return VectorUnit::avx512;
  if (name == "avx2") return VectorUnit::avx2;
  if (name == "baseline") return VectorUnit::baseline;
  throw_cannot_run("SHARDKIT_VECTORS is {}, and must be baseline, avx2 or avx512", quote(name));
}

}  // namespace

VectorUnit vector_unit() {
  static const VectorUnit unit = std::min(widest_of_processor(), widest_allowed());
  return unit;
}

}  // namespace shardkit
