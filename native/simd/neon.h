// NEON with the dot product extension. See common.h for the contract.
#pragma once

#include <arm_neon.h>

#include "simd/common.h"

namespace finback {
namespace {

using Floats = float32x4_t;
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr bool kCentredBytes = true, kShortSums = false;
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kMatrixUnits = true;  // i8mm.h has the rest
#else
constexpr bool kMatrixUnits = false;
#endif

FINBACK_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
FINBACK_INLINE Floats load(const float* p) { return vld1q_f32(p); }
FINBACK_INLINE Floats load(const Half* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(read<uint16x4_t>(p)));
}
FINBACK_INLINE Floats load(const BFloat* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(read<uint16x4_t>(p), 16));
}
FINBACK_INLINE uint8x8_t load_four(const void* p) { return vcreate_u8(read<uint32_t>(p)); }
FINBACK_INLINE Floats load(const Exponent* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(vshll_n_u8(load_four(p), 7)), 16));
}
FINBACK_INLINE Floats load(const int8_t* p) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four(p))))));
}
FINBACK_INLINE Floats load(const Fp8* p) {
  const int16x4_t shifted = vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load_four(p)), 7));
  return vcvt_f32_f16(vreinterpret_f16_s16(vand_s16(shifted, vdup_n_s16(~0x4000))));
}
FINBACK_INLINE void store(float* p, Floats x) { vst1q_f32(p, x); }
FINBACK_INLINE void store(Half* p, Floats x) {
  const uint16x4_t halves = vreinterpret_u16_f16(vcvt_f16_f32(x));
  std::memcpy(p, &halves, sizeof halves);
}
FINBACK_INLINE void store(int16_t* p, Floats x) { write(p, vqmovn_s32(vcvtnq_s32_f32(x))); }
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

template <int Distance>
FINBACK_INLINE Floats swapped(Floats x) {
  return Distance == 2 ? vextq_f32(x, x, 2) : vrev64q_f32(x);
}

using Pairs = int16x8_t;
using Ints = int32x4_t;

FINBACK_INLINE Pairs splat(Pair<int16_t> x) {
  return vreinterpretq_s16_s32(vdupq_n_s32(read<int32_t>(&x)));
}
FINBACK_INLINE Pairs load(const Pair<int16_t>* p) { return read<Pairs>(p); }
FINBACK_INLINE Pairs load(const Pair<int8_t>* p) { return vmovl_s8(read<int8x8_t>(p)); }
FINBACK_INLINE Ints load(const int32_t* p) { return read<Ints>(p); }
FINBACK_INLINE void store(int32_t* p, Ints x) { write(p, x); }
FINBACK_INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
FINBACK_INLINE Ints fma(Pairs a, Pairs b, Ints sums) {
  const Ints low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
  return vaddq_s32(sums, vpaddq_s32(low, vmull_high_s16(a, b)));
}

using Codes = int8x16_t;
using Sums4 = int32x4_t;
using Sums8 = int32x4_t;

FINBACK_INLINE Codes low_nibbles(const uint8_t* p) {
  return vreinterpretq_s8_u8(vandq_u8(vld1q_u8(p), vdupq_n_u8(15)));
}
FINBACK_INLINE Codes high_nibbles(const uint8_t* p) {
  return vreinterpretq_s8_u8(vshrq_n_u8(vld1q_u8(p), 4));
}
FINBACK_INLINE Codes bytes(const uint8_t* p) {
  return vreinterpretq_s8_u8(veorq_u8(vld1q_u8(p), vdupq_n_u8(128)));
}
FINBACK_INLINE Codes bit_field(const uint8_t* p, int shift, int mask) {
  const uint8x16_t x = vshlq_u8(vld1q_u8(p), vdupq_n_s8(static_cast<int8_t>(-shift)));
  return vreinterpretq_s8_u8(vandq_u8(x, vdupq_n_u8(static_cast<uint8_t>(mask))));
}
FINBACK_INLINE Codes lane_nibbles(const uint8_t* p, int shift) {
  const uint32x4_t own = vmovl_u16(vget_low_u16(vmovl_u8(load_four(p))));
  const uint32x4_t nibbles = vandq_u32(vshlq_u32(own, vdupq_n_s32(-shift)), vdupq_n_u32(15));
  return vreinterpretq_s8_u32(vmulq_n_u32(nibbles, 0x01010101));
}
FINBACK_INLINE Codes add_bytes(Codes a, Codes b) {
  return vreinterpretq_s8_u8(vaddq_u8(vreinterpretq_u8_s8(a), vreinterpretq_u8_s8(b)));
}
FINBACK_INLINE Codes multiply_bytes(Codes a, Codes b) {
  return vreinterpretq_s8_u8(vmulq_u8(vreinterpretq_u8_s8(a), vreinterpretq_u8_s8(b)));
}
FINBACK_INLINE Codes bit_or(Codes a, Codes b) { return vorrq_s8(a, b); }
FINBACK_INLINE Codes lookup(const int8_t* table, Codes nibbles) {
  return vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s8(nibbles));
}

// The instruction picks its four activations from a vector of sixteen, so one load serves four.
struct Broadcast {
  int8x16_t sixteen;
  int lane;  // a constant, once the loop over columns is unrolled
};
FINBACK_INLINE Broadcast broadcast(const int8_t* x, int column) {
  return {vld1q_s8(x + column / 16 * 16), column / 4 % 4};
}

FINBACK_INLINE Sums8 dot8(Sums8 sums, Codes w, Broadcast x) {
  if (x.lane == 0) return vdotq_laneq_s32(sums, w, x.sixteen, 0);
  if (x.lane == 1) return vdotq_laneq_s32(sums, w, x.sixteen, 1);
  if (x.lane == 2) return vdotq_laneq_s32(sums, w, x.sixteen, 2);
  return vdotq_laneq_s32(sums, w, x.sixteen, 3);
}
FINBACK_INLINE Floats finish(Sums8 sums) { return vcvtq_f32_s32(sums); }

}  // namespace
}  // namespace finback
