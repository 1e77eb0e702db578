// fp16 and fp8 conversions of single numbers, in plain C++.
#pragma once

#include "simd/common.h"

namespace finback {
namespace {

FINBACK_INLINE float from_bits(uint32_t bits) { return read<float>(&bits); }
FINBACK_INLINE uint32_t to_bits(float x) { return read<uint32_t>(&x); }

FINBACK_INLINE float to_float(Half half) {
  const uint32_t bits = static_cast<uint16_t>(half), magnitude = bits & 0x7fff;
  // Scaling moves the exponent's bias from 15 to 127, and is right for subnormals too.
  const float value = from_bits(magnitude << 13) * 0x1p112f;
  return from_bits(to_bits(value) | (magnitude >= 0x7c00 ? 0x7f800000 : 0) | (bits & 0x8000) << 16);
}

FINBACK_INLINE Half to_half(float x) {
  const uint32_t sign = to_bits(x) >> 16 & 0x8000, magnitude = to_bits(x) & 0x7fffffff;
  uint32_t bits;
  if (magnitude >= to_bits(0x1p16f)) {
    bits = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < to_bits(0x1p-14f)) {
    bits = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);  // 0.5 has a subnormal's spacing
  } else {
    bits = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;  // ties go to even
  }
  return static_cast<Half>(sign | bits);
}

// Rounds to nearest, ties to even, and saturates at 448.
FINBACK_INLINE Fp8 to_fp8(float x) {
  const uint32_t sign = to_bits(x) >> 24 & 0x80, magnitude = to_bits(x) & 0x7fffffff;
  uint32_t bits;
  if (magnitude >= to_bits(448)) {
    bits = 0x7e;
  } else if (magnitude < to_bits(0x1p-6f)) {
    bits = to_bits(from_bits(magnitude) + 0x1p14f) - to_bits(0x1p14f);
  } else {
    bits = (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  }
  return static_cast<Fp8>(sign | bits);
}

}  // namespace
}  // namespace finback
