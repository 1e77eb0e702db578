// NEON with the dot product extension. See common.h for the contract.
#pragma once

#include <arm_neon.h>

#include "simd/common.h"

namespace finback {
namespace {

using Floats = float32x4_t;
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr bool kCentredBytes = true;

FINBACK_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
FINBACK_INLINE Floats load(const float* p) { return vld1q_f32(p); }
FINBACK_INLINE Floats load(const Half* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(read<uint16x4_t>(p)));
}
FINBACK_INLINE Floats load(const BFloat* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(read<uint16x4_t>(p), 16));
}
FINBACK_INLINE void store(float* p, Floats x) { vst1q_f32(p, x); }
FINBACK_INLINE void store(Half* p, Floats x) {
  const uint16x4_t halves = vreinterpret_u16_f16(vcvt_f16_f32(x));
  std::memcpy(p, &halves, sizeof halves);
}
FINBACK_INLINE void store(int8_t* p, Floats x) {
  const int16x4_t shorts = vqmovn_s32(vcvtnq_s32_f32(x));
  const int8x8_t bytes = vqmovn_s16(vcombine_s16(shorts, shorts));
  std::memcpy(p, &bytes, kLanes);
}

FINBACK_INLINE Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
FINBACK_INLINE Floats sub(Floats a, Floats b) { return vsubq_f32(a, b); }
FINBACK_INLINE Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
FINBACK_INLINE Floats div(Floats a, Floats b) { return vdivq_f32(a, b); }
FINBACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FINBACK_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
FINBACK_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
FINBACK_INLINE Floats nearest(Floats x) { return vrndnq_f32(x); }
FINBACK_INLINE Floats pow2(Floats n) {
  return vreinterpretq_f32_s32(vshlq_n_s32(vcvtnq_s32_f32(add(n, splat(127))), 23));
}
FINBACK_INLINE float sum(Floats x) { return vaddvq_f32(x); }
FINBACK_INLINE float largest(Floats x) { return vmaxvq_f32(x); }

struct Codes {
  int8x16_t chunks[kChunks];
};

FINBACK_INLINE void unpack4(const uint8_t* p, Codes& w) {
  FINBACK_UNROLL for (int c = 0; c < kChunks / 2; ++c) {
    const uint8x16_t bytes = vld1q_u8(p + c * kChunkBytes);
    w.chunks[2 * c] = vreinterpretq_s8_u8(vandq_u8(bytes, vdupq_n_u8(15)));
    w.chunks[2 * c + 1] = vreinterpretq_s8_u8(vshrq_n_u8(bytes, 4));
  }
}

FINBACK_INLINE void unpack8(const uint8_t* p, Codes& w) {
  FINBACK_UNROLL for (int c = 0; c < kChunks; ++c) {
    w.chunks[c] = vreinterpretq_s8_u8(veorq_u8(vld1q_u8(p + c * kChunkBytes), vdupq_n_u8(128)));
  }
}

// The by-lane form broadcasts for free, so two loads feed all eight products.
FINBACK_INLINE Floats dot8(const Codes& w, const int8_t* x) {
  int32x4_t total = vdupq_n_s32(0);
  FINBACK_UNROLL for (int c = 0; c < kChunks; c += 4) {
    const int8x16_t columns = vld1q_s8(x + 4 * c);
    total = vdotq_laneq_s32(total, w.chunks[c], columns, 0);
    total = vdotq_laneq_s32(total, w.chunks[c + 1], columns, 1);
    total = vdotq_laneq_s32(total, w.chunks[c + 2], columns, 2);
    total = vdotq_laneq_s32(total, w.chunks[c + 3], columns, 3);
  }
  return vcvtq_f32_s32(total);
}

FINBACK_INLINE Floats dot4(const Codes& w, const int8_t* x) { return dot8(w, x); }

}  // namespace
}  // namespace finback
