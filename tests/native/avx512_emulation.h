// AVX-512 through SIMDe, for CPUs that lack it, with what older releases of SIMDe leave out.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

namespace emulated {
namespace {

template <class To, class From>
To as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Each half of the input through an AVX2 instruction.
template <class Out, class OutHalf, class InHalf, class In, class Convert>
Out by_halves(In in, Convert convert) {
  struct Ins {
    InHalf low, high;
  };
  struct Outs {
    OutHalf low, high;
  };
  const Ins halves = as<Ins>(in);
  return as<Out>(Outs{convert(halves.low), convert(halves.high)});
}

struct Lanes {
  float at[16];
};

template <class Combine>
float reduce(simde__m512 x, Combine combine) {
  Lanes lanes = as<Lanes>(x);
  for (int width = 8; width; width /= 2) {
    for (int i = 0; i < width; ++i) lanes.at[i] = combine(lanes.at[i], lanes.at[i + width]);
  }
  return lanes.at[0];
}

}  // namespace
}  // namespace emulated

#pragma GCC diagnostic ignored "-Wignored-attributes"
#define FINBACK_HALVES(Out, OutHalf, InHalf, x, expression) \
  emulated::by_halves<Out, OutHalf, InHalf>(x, [](InHalf h) { return expression; })

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) FINBACK_HALVES(simde__m512, __m256, __m128i, (x), _mm256_cvtph_ps(h))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode) \
  FINBACK_HALVES(__m256i, __m128i, __m256, (x), _mm256_cvtps_ph(h, mode))
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) \
  FINBACK_HALVES(simde__m512i, __m256i, __m128i, (x), _mm256_cvtepu16_epi32(h))
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) \
  FINBACK_HALVES(simde__m512i, __m256i, int64_t, (x), _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)))
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(x) \
  FINBACK_HALVES(simde__m512i, __m256i, __m256, (x), _mm256_cvtps_epi32(h))
#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(x) \
  FINBACK_HALVES(simde__m512, __m256, __m256i, (x), _mm256_cvtepi32_ps(h))
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(sums, a, b) simde_mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#undef _mm512_roundscale_ps
#define _mm512_roundscale_ps(x, mode) \
  FINBACK_HALVES(simde__m512, __m256, __m256, (x), _mm256_round_ps(h, mode))
#undef _mm512_reduce_add_ps
#define _mm512_reduce_add_ps(x) emulated::reduce(x, [](float a, float b) { return a + b; })
#undef _mm512_reduce_max_ps
#define _mm512_reduce_max_ps(x) emulated::reduce(x, [](float a, float b) { return a > b ? a : b; })
