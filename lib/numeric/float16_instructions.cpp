#include "lib/numeric/float16_instructions.hpp"

#include "lib/base/vectors.hpp"
#include "lib/numeric/float_formats.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardkit {

#ifdef __x86_64__

namespace {

constexpr size_t kHalvesInVector = 8;

[[gnu::target("avx2,f16c")]] __m128i round_to_halves(__m256 numbers) {
  using namespace float16_bits;
  const __m128i halves = _mm256_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT);
  // The instruction keeps a NaN's payload. A signed minimum drops that of a positive one, and an
  // unsigned minimum that of a negative one.
  return _mm_min_epu16(_mm_min_epi16(halves, _mm_set1_epi16(kQuietNaN)),
                       _mm_set1_epi16(static_cast<std::int16_t>(kQuietNaN | kSignMask)));
}

[[gnu::target("avx2,f16c")]] void narrow_eight_float32(const char* elements, char* out) {
  const __m256 numbers = _mm256_loadu_ps(reinterpret_cast<const float*>(elements));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), round_to_halves(numbers));
}

[[gnu::target("avx2,f16c")]] void narrow_eight_bfloat16(const char* elements, char* out) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(elements));
  // Each half of the vector takes four of the elements, with two zero bytes below each.
  const __m256i places =
      _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9, -1, -1,
                       10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  const __m256i widened = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), round_to_halves(_mm256_castsi256_ps(widened)));
}

[[gnu::target("avx2,f16c")]] void widen_eight_float16(const char* elements, char* out) {
  using namespace float16_bits;
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(elements));
  const __m128i magnitudes = halves & _mm_set1_epi16(kMagnitudeMask);
  __m256i bits = _mm256_castps_si256(_mm256_cvtph_ps(halves));
  // The instruction makes a signalling NaN quiet, so that bit is cleared again.
  const __m128i quieted = _mm_cmpgt_epi16(magnitudes, _mm_set1_epi16(kInfinity)) &
                          _mm_andnot_si128(halves, _mm_set1_epi16(kQuietNaN - kInfinity));
  bits ^= _mm256_slli_epi32(_mm256_cvtepu16_epi32(quieted), kMantissaShift);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), bits);
}

template <class From, class To, auto kConvertEight>
[[gnu::target("avx2,f16c"), gnu::flatten]] void convert_vectors(const char* elements, size_t count,
                                                                char* out) {
#pragma GCC unroll 4
  for (size_t i = 0; i < count; i += kHalvesInVector) {
    kConvertEight(elements + i * sizeof(typename From::Bits), out + i * sizeof(typename To::Bits));
  }
}

template <class From, class To, auto kConvertEight>
size_t convert_whole_vectors(const char* elements, size_t count, char* out) {
  if (vector_unit() < VectorUnit::avx2) return 0;
  const size_t whole = count / kHalvesInVector * kHalvesInVector;
  convert_vectors<From, To, kConvertEight>(elements, whole, out);
  return whole;
}

}  // namespace

size_t narrow_float32_to_float16(const char* elements, size_t count, char* out) {
  return convert_whole_vectors<Float32, Float16, narrow_eight_float32>(elements, count, out);
}

size_t narrow_bfloat16_to_float16(const char* elements, size_t count, char* out) {
  return convert_whole_vectors<BFloat16, Float16, narrow_eight_bfloat16>(elements, count, out);
}

size_t widen_float16_to_float32(const char* elements, size_t count, char* out) {
  return convert_whole_vectors<Float16, Float32, widen_eight_float16>(elements, count, out);
}

#else

size_t narrow_float32_to_float16(const char* /*elements*/, size_t /*count*/, char* /*out*/) {
  return 0;
}

size_t narrow_bfloat16_to_float16(const char* /*elements*/, size_t /*count*/, char* /*out*/) {
  return 0;
}

size_t widen_float16_to_float32(const char* /*elements*/, size_t /*count*/, char* /*out*/) {
  return 0;
}

#endif

}  // namespace shardkit
