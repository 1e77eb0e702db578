// Kernels over one row.
#pragma once

#include <math.h>

#include <bit>

#include "simd/simd.h"

namespace finback {
namespace {

template <class T>
void widen_row(const Table& table, int row, float* out) {
  const int width = table.blocks * kBlock;
  const T* values = reinterpret_cast<const T*>(table.data) + static_cast<size_t>(row) * width;
  for (int i = 0; i < width; i += kLanes) store(out + i, load(values + i));
}

void read_row(const Table& table, int row, float* __restrict out) {
  if (table.format == Format::kFp32) return widen_row<float>(table, row, out);
  if (table.format == Format::kFp16) return widen_row<Half>(table, row, out);
  if (table.format == Format::kBf16) return widen_row<BFloat>(table, row, out);
  const uint8_t* codes = table.data + row * (table.blocks * (kBlock + sizeof(Half)));
  const uint8_t* scales = codes + table.blocks * kBlock;
  for (int b = 0; b < table.blocks; ++b, codes += kBlock, out += kBlock) {
    const float scale = to_float(read<Half>(scales + b * sizeof(Half)));
    for (int i = 0; i < kBlock; ++i) out[i] = static_cast<float>(codes[i] - 128) * scale;
  }
}

float dot(const float* a, const float* b, int size) {
  Floats totals[kPanelVectors] = {};
  int i = 0;
  for (; i + kPanel <= size; i += kPanel) {
    FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      totals[v] = fma(load(a + i + v * kLanes), load(b + i + v * kLanes), totals[v]);
    }
  }
  Floats total = splat(0);
  for (; i < size; i += kLanes) {
    total = fma(load(a + i, size - i, 0), load(b + i, size - i, 0), total);
  }
  for (const Floats& part : totals) total = add(total, part);
  return sum(total);
}

void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  const float scale = 1 / sqrtf(dot(x, x, size) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

// Sylvester's Hadamard matrix, of one vector's size.
struct LaneHadamard {
  float signs[kLanes][kLanes];

  constexpr LaneHadamard() : signs{} {
    for (unsigned i = 0; i < kLanes; ++i) {
      for (unsigned j = 0; j < kLanes; ++j) signs[i][j] = std::popcount(i & j) % 2 ? -1.f : 1.f;
    }
  }
};

// One block, times `factors`, times the Hadamard matrix of its size. `out` may be x.
void hadamard(const float* x, const float* factors, float* out) {
  static constexpr LaneHadamard kMatrix;
  alignas(64) float scaled[kBlock];
  FINBACK_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    store(scaled + i, mul(load(x + i), load(factors + i)));
  }
  FINBACK_RELOAD;  // a broadcast from memory is free, and one from a register is a shuffle
  Floats sums[kPanelVectors] = {};
  FINBACK_UNROLL for (int i = 0; i < kLanes; ++i) {
    FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums[v] = fma(splat(scaled[v * kLanes + i]), load(kMatrix.signs[i]), sums[v]);
    }
  }
  FINBACK_UNROLL for (int distance = 1; distance < kPanelVectors; distance *= 2) {
    FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      if (v & distance) continue;
      const Floats a = sums[v], b = sums[v | distance];
      sums[v] = add(a, b), sums[v | distance] = sub(a, b);
    }
  }
  FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(out + v * kLanes, sums[v]);
}

void quantize(const float* x, Block* out) {
  Floats peak = splat(0), faults = splat(0), total = splat(0);
  FINBACK_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    peak = max(peak, max(load(x + i), negate(load(x + i))));
    faults = fma(load(x + i), splat(0), faults);
  }
  const float scale = largest(peak) / 127;
  const Floats inverse = splat(scale > 1e-30f ? 1 / scale : 0);
  FINBACK_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    if (i == kBlock / 2) out->low_offset = -8 * scale * sum(total);
    const Floats codes = nearest(mul(load(x + i), inverse));
    store(out->codes + i, codes);
    total = add(total, codes);
  }
  // Codes cannot hold a NaN or an infinity, so the scale carries it on to the logits.
  out->scale = scale + sum(faults);
  out->offset = -8 * scale * sum(total);
}

// up *= silu(gate), for a multiple of kPanel values.
void swiglu(const float* gate, float* up, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats g = load(gate + i);
    store(up + i, div(mul(g, load(up + i)), add(splat(1), exp(negate(g)))));
  }
}

void clamped_swiglu(const float* gate, float* up, int size, Clamp rule) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats g = min(splat(rule.limit), load(gate + i));
    const Floats u = add(clamp(load(up + i), -rule.limit, rule.limit), splat(1));
    store(up + i, div(mul(g, u), add(splat(1), exp(mul(g, splat(-rule.slope))))));
  }
}

float largest(const float* x, int size) {
  Floats peak = splat(-INFINITY);
  for (int i = 0; i < size; i += kLanes) peak = max(peak, load(x + i, size - i, -INFINITY));
  return largest(peak);
}

// The largest of each `group` values, a multiple of kLanes. Returns whether all are finite.
bool peaks(const float* x, int size, int group, float* out) {
  Floats faults = splat(0);
  for (int first = 0; first < size; first += group) {
    Floats peak = splat(-INFINITY);
    for (int i = first; i < lesser(size, first + group); i += kLanes) {
      const Floats values = load(x + i, size - i, x[i]);
      peak = max(values, peak);
      faults = add(faults, sub(values, values));
    }
    *out++ = largest(peak);
  }
  return sum(faults) == 0;
}

// out = exp((x - shift) * scale), padded with zeros to a whole vector. Returns their sum.
float exponentiate(const float* x, int size, float shift, float scale, float* out) {
  Floats total = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Floats e = exp(mul(sub(load(x + i, size - i, -INFINITY), splat(shift)), splat(scale)));
    store(out + i, e);
    total = add(total, e);
  }
  return sum(total);
}

}  // namespace
}  // namespace finback
