// Plain C++ for any CPU, in loops that a compiler can vectorise. See common.h for the contract.
#pragma once

#include "simd/common.h"
#include "simd/half.h"

namespace finback {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr bool kCentredBytes = true;

struct Floats {
  float at[kLanes];
};

template <class Lane>
FINBACK_INLINE Floats lanes(Lane lane) {
  return {{lane(0), lane(1), lane(2), lane(3)}};
}

FINBACK_INLINE Floats splat(float x) { return {{x, x, x, x}}; }
FINBACK_INLINE Floats load(const float* p) { return read<Floats>(p); }
FINBACK_INLINE Floats load(const Half* p) {
  return lanes([&](int i) { return to_float(p[i]); });
}
FINBACK_INLINE Floats load(const BFloat* p) {
  return lanes([&](int i) { return from_bits(static_cast<uint32_t>(p[i]) << 16); });
}

FINBACK_INLINE Floats add(Floats a, Floats b) {
  return lanes([&](int i) { return a.at[i] + b.at[i]; });
}
FINBACK_INLINE Floats sub(Floats a, Floats b) {
  return lanes([&](int i) { return a.at[i] - b.at[i]; });
}
FINBACK_INLINE Floats mul(Floats a, Floats b) {
  return lanes([&](int i) { return a.at[i] * b.at[i]; });
}
FINBACK_INLINE Floats div(Floats a, Floats b) {
  return lanes([&](int i) { return a.at[i] / b.at[i]; });
}
FINBACK_INLINE Floats fma(Floats a, Floats b, Floats c) { return add(mul(a, b), c); }
FINBACK_INLINE Floats min(Floats a, Floats b) {
  return lanes([&](int i) { return a.at[i] < b.at[i] ? a.at[i] : b.at[i]; });
}
FINBACK_INLINE Floats max(Floats a, Floats b) {
  return lanes([&](int i) { return a.at[i] > b.at[i] ? a.at[i] : b.at[i]; });
}

// Adding this rounds a small number to a whole one, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

FINBACK_INLINE Floats nearest(Floats x) { return sub(add(x, splat(kRounder)), splat(kRounder)); }
FINBACK_INLINE Floats pow2(Floats n) {
  return lanes([&](int i) { return from_bits(to_bits(n.at[i] + (kRounder + 127)) << 23); });
}
FINBACK_INLINE float sum(Floats x) { return (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); }
FINBACK_INLINE float largest(Floats x) {
  x = max(x, {{x.at[2], x.at[3], x.at[0], x.at[1]}});
  return max(x, splat(x.at[1])).at[0];
}

FINBACK_INLINE void store(float* p, Floats x) { std::memcpy(p, &x, sizeof x); }
FINBACK_INLINE void store(Half* p, Floats x) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_half(x.at[i]);
}
FINBACK_INLINE void store(int8_t* p, Floats x) {
  for (int i = 0; i < kLanes; ++i) p[i] = static_cast<int8_t>(to_bits(x.at[i] + kRounder));
}

struct Codes {
  int16_t rows[kLanes][kBlock];
};

FINBACK_INLINE void unpack4(const uint8_t* p, Codes& w) {
  for (int c = 0; c < kChunks / 2; ++c) {
    for (int row = 0; row < kLanes; ++row) {
      const uint8_t* bytes = p + c * kChunkBytes + 4 * row;
      for (int i = 0; i < 4; ++i) {
        w.rows[row][8 * c + i] = bytes[i] & 15;
        w.rows[row][8 * c + 4 + i] = bytes[i] >> 4;
      }
    }
  }
}

FINBACK_INLINE void unpack8(const uint8_t* p, Codes& w) {
  for (int c = 0; c < kChunks; ++c) {
    for (int row = 0; row < kLanes; ++row) {
      const uint8_t* bytes = p + c * kChunkBytes + 4 * row;
      for (int i = 0; i < 4; ++i) w.rows[row][4 * c + i] = static_cast<int16_t>(bytes[i] - 128);
    }
  }
}

FINBACK_INLINE Floats dot8(const Codes& w, const int8_t* x) {
  return lanes([&](int row) {
    int32_t total = 0;
    for (int i = 0; i < kBlock; ++i) total += w.rows[row][i] * x[i];
    return static_cast<float>(total);
  });
}

FINBACK_INLINE Floats dot4(const Codes& w, const int8_t* x) { return dot8(w, x); }

}  // namespace
}  // namespace finback
