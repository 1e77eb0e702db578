// Rounding one block of weights with the scale that loses least.
#pragma once

#include "kernels/kernels.h"
#include "kernels/rows.h"

namespace finback {
namespace {

// Tries several step sizes around the one that just covers the block. Each fixes a set of codes,
// whose best scale is then a least-squares fit, with errors weighted by `importance`.
void search_scale(const float* w, const float* importance, Grid grid, uint8_t* codes, float* scale,
                  uint8_t* zero) {
  const float top = static_cast<float>((1 << grid.bits) - 1), middle = (top + 1) / 2;
  Floats highs = splat(0), lows = splat(0);
  for (int i = 0; i < grid.block; i += kLanes) {
    highs = max(highs, load(w + i));
    lows = min(lows, load(w + i));
  }
  const float high = largest(highs), low = -largest(negate(lows));
  // A symmetric grid reaches one step further down than up, so the largest weight goes there.
  const float range = !grid.symmetric ? high - low : high > -low ? -high : -low;
  const float steps = grid.symmetric ? middle : top;
  const Floats bend = splat(grid.bend), slope = splat(1 - middle * grid.bend);
  const auto rounded = [&](int i, float inverse, float origin) {
    Floats x = mul(load(w + i), splat(inverse));
    if (grid.bend != 0) x = div(x, fma(max(x, negate(x)), bend, slope));
    return clamp(nearest(x), -origin, top - origin);
  };
  const auto worth = [&](Floats k) {
    if (grid.bend == 0) return k;
    return nearest(
        div(mul(k, mul(slope, splat(kBentGain))), sub(splat(1), mul(max(k, negate(k)), bend))));
  };

  float best_gain = 0, best_scale = 0, best_origin = middle;
  const int reach = grid.bits < 8 ? 7 : 0;  // at 8 bits a search gains nothing
  for (int trial = -reach; trial <= reach && fabsf(range) > 1e-20f; ++trial) {
    const float inverse = (steps + 0.15f * static_cast<float>(trial)) / range;
    const float centred = top / 2 - (high + low) / 2 * inverse;
    const float origin = grid.symmetric ? middle : fminf(top, fmaxf(0, rintf(centred)));
    Floats cross = splat(0), square = splat(0);
    for (int i = 0; i < grid.block; i += kLanes) {
      const Floats q = worth(rounded(i, inverse, origin)), weighted = mul(q, load(importance + i));
      cross = fma(weighted, load(w + i), cross);
      square = fma(weighted, q, square);
    }
    const float numerator = sum(cross), fit = numerator / sum(square), gain = fit * numerator;
    const bool better = gain > best_gain;
    best_scale = better ? fit : best_scale;
    best_origin = better ? origin : best_origin;
    best_gain = better ? gain : best_gain;
  }

  const float stored = to_float(to_half(best_scale));
  for (int i = 0; i < grid.block; i += kLanes) {
    const Floats q = rounded(
        i, stored != 0 ? 1 / (grid.bend != 0 ? kBentGain * stored : stored) : 0, best_origin);
    store(reinterpret_cast<int8_t*>(codes + i), add(q, splat(best_origin - 128)));
  }
  for (int i = 0; i < grid.block; ++i) codes[i] ^= 128;
  float highest;
  *scale = peaks(w, grid.block, grid.block, &highest) ? stored : NAN;
  *zero = static_cast<uint8_t>(best_origin);
}

}  // namespace
}  // namespace finback
