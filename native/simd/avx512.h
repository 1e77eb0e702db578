// AVX-512 with VNNI. See common.h for the contract.
#pragma once

#if defined(FINBACK_EMULATE_X86)
#include "avx512_emulation.h"  // in tests/native
#else
#include <immintrin.h>
#endif

#include "simd/common.h"

namespace finback {
namespace {

using Floats = __m512;
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr bool kCentredBytes = false, kShortSums = false, kMatrixUnits = false;

FINBACK_INLINE __m256i load_shorts(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

FINBACK_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
FINBACK_INLINE Floats load(const float* p) { return _mm512_loadu_ps(p); }
FINBACK_INLINE Floats load(const Half* p) { return _mm512_cvtph_ps(load_shorts(p)); }
FINBACK_INLINE Floats load(const BFloat* p) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_shorts(p)), 16));
}
FINBACK_INLINE Floats load(const Exponent* p) {
  const __m256i shorts = _mm256_cvtepu8_epi16(read<__m128i>(p));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(shorts), 23));
}
FINBACK_INLINE Floats load(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(p)));
}
FINBACK_INLINE Floats load(const Fp8* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(p)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)));
}
FINBACK_INLINE void store(float* p, Floats x) { _mm512_storeu_ps(p, x); }
FINBACK_INLINE void store(Half* p, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
FINBACK_INLINE void store(int8_t* p, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}

FINBACK_INLINE void store(int16_t* p, Floats x) {
  write(p, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x)));
}

FINBACK_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
FINBACK_INLINE Floats sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
FINBACK_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
FINBACK_INLINE Floats div(Floats a, Floats b) { return _mm512_div_ps(a, b); }
FINBACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FINBACK_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
FINBACK_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
FINBACK_INLINE Floats nearest(Floats x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
FINBACK_INLINE Floats pow2(Floats n) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtps_epi32(add(n, splat(127))), 23));
}
FINBACK_INLINE float sum(Floats x) { return _mm512_reduce_add_ps(x); }
FINBACK_INLINE float largest(Floats x) { return _mm512_reduce_max_ps(x); }

template <int Distance>
FINBACK_INLINE Floats swapped(Floats x) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(Distance)), x);
}

// With the intrinsics, GCC copies each accumulator between registers. Inline assembly avoids that.
#if defined(__GNUC__) && !defined(__clang__) && !defined(FINBACK_EMULATE_X86)
#define FINBACK_DOT(name, sums, a, b) \
  __asm__("vp" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#else
#define FINBACK_DOT(name, sums, a, b) sums = _mm512_##name##_epi32(sums, a, b)
#endif

using Pairs = __m512i;
using Ints = __m512i;

FINBACK_INLINE Pairs splat(Pair<int16_t> x) { return _mm512_set1_epi32(read<int32_t>(&x)); }
FINBACK_INLINE Pairs load(const Pair<int16_t>* p) { return _mm512_loadu_si512(p); }
FINBACK_INLINE Pairs load(const Pair<int8_t>* p) { return _mm512_cvtepi8_epi16(load_shorts(p)); }
FINBACK_INLINE Ints load(const int32_t* p) { return _mm512_loadu_si512(p); }
FINBACK_INLINE void store(int32_t* p, Ints x) { _mm512_storeu_si512(p, x); }
FINBACK_INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
FINBACK_INLINE Ints fma(Pairs a, Pairs b, Ints sums) {
  FINBACK_DOT(dpwssd, sums, a, b);
  return sums;
}

using Codes = __m512i;
using Sums4 = __m512i;
using Sums8 = __m512i;

FINBACK_INLINE Codes bytes(const uint8_t* p) { return _mm512_loadu_si512(p); }
FINBACK_INLINE Codes low_nibbles(const uint8_t* p) {
  return _mm512_and_si512(bytes(p), _mm512_set1_epi8(15));
}
FINBACK_INLINE Codes high_nibbles(const uint8_t* p) {
  return _mm512_and_si512(_mm512_srli_epi16(bytes(p), 4), _mm512_set1_epi8(15));
}
FINBACK_INLINE Codes bit_field(const uint8_t* p, int shift, int mask) {
  const Codes x =
      shift < 0 ? _mm512_slli_epi16(bytes(p), -shift) : _mm512_srli_epi16(bytes(p), shift);
  return _mm512_and_si512(x, _mm512_set1_epi8(static_cast<char>(mask)));
}
FINBACK_INLINE Codes lane_nibbles(const uint8_t* p, int shift) {
  const Codes lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const Codes own = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(p)),
                                        _mm512_mullo_epi32(lanes, _mm512_set1_epi8(1)));
  return _mm512_and_si512(_mm512_srli_epi16(own, shift), _mm512_set1_epi8(15));
}
FINBACK_INLINE Codes add_bytes(Codes a, Codes b) { return _mm512_add_epi8(a, b); }
FINBACK_INLINE Codes multiply_bytes(Codes a, Codes b) {
  return _mm512_mullo_epi16(a, _mm512_srli_epi16(b, 8));
}
FINBACK_INLINE Codes bit_or(Codes a, Codes b) { return _mm512_or_si512(a, b); }
FINBACK_INLINE Codes lookup(const int8_t* table, Codes nibbles) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), nibbles);
}
FINBACK_INLINE Codes broadcast(const int8_t* x, int column) {
  return _mm512_set1_epi32(read<int32_t>(x + column));
}

FINBACK_INLINE Sums8 dot8(Sums8 sums, Codes w, Codes x) {
  FINBACK_DOT(dpbusd, sums, w, x);
  return sums;
}
FINBACK_INLINE Floats finish(Sums8 sums) { return to_floats(sums); }

}  // namespace
}  // namespace finback
