// The vector layer of the instruction set being compiled, and what is built on it alone.
#pragma once

#include FINBACK_SIMD_HEADER
#include "simd/half.h"

namespace finback {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

// Loads kLanes values, with `fill` in place of those past `count`.
FINBACK_INLINE Floats load(const float* p, int count, float fill) {
  if (count >= kLanes) return load(p);
  float padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? p[i] : fill;
  return load(padded);
}

FINBACK_INLINE void store(Fp8* p, Floats x) {
  float values[kLanes];
  store(values, x);
  for (int i = 0; i < kLanes; ++i) p[i] = to_fp8(values[i]);
}

FINBACK_INLINE Floats negate(Floats x) { return sub(splat(0), x); }
FINBACK_INLINE Floats magnitude(Floats x) { return max(x, negate(x)); }
FINBACK_INLINE Floats clamp(Floats x, float low, float high) {
  return min(splat(high), max(splat(low), x));
}

// Returns 1 / scale, or 0 for the scale of a block of zeros.
FINBACK_INLINE float inverse_of(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// e^x within 2 ulp. It is exactly zero from -88 down, so that masked scores weigh nothing.
FINBACK_INLINE Floats exp(Floats x) {
  x = clamp(x, -88, 88);
  const Floats n = nearest(mul(x, splat(1.44269504f)));
  // ln 2 comes in two parts, so that the remainder loses no bits.
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  Floats series = splat(1 / 5040.f);
  FINBACK_UNROLL for (const float term : kTaylor) series = fma(series, r, splat(term));
  return mul(series, pow2(n));
}

}  // namespace
}  // namespace finback
