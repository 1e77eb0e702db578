// Quantises weights, searching for the scales with the least error.
#pragma once

#include <initializer_list>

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
    if (grid.bend != 0) x = div(x, fma(magnitude(x), bend, slope));
    return clamp(nearest(x), -origin, top - origin);
  };
  const auto worth = [&](Floats k) {
    if (grid.bend == 0) return k;
    return nearest(
        div(mul(k, mul(slope, splat(kBentGain))), sub(splat(1), mul(magnitude(k), bend))));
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

// Searches the steps of stepped int4. Each lane has one block, so a trial needs no sum across
// lanes.
struct StepSearch {
  alignas(64) float w[kBlock][kLanes];  // in units of their superblock's factor
  Floats best_error = splat(INFINITY), best_byte = splat(0);

  static Floats codes(Floats w, Floats inverse, Floats origin) {
    return clamp(nearest(fma(w, inverse, origin)), 0, 15);
  }

  // Tries the grid with this step whose base is nearest to `wanted`.
  void trial(Floats step, Floats wanted) {
    const Floats unshifted = fma(step, splat(-8), splat(base_of(0, 0) + 8));
    const auto shift_for = [&](Floats base) { return mul(sub(base, unshifted), splat(0.25f)); };
    // Rounded inwards, so that the whole grid stays within int8.
    const Floats least = nearest(add(shift_for(splat(-128)), splat(0.375f)));
    const Floats most = nearest(sub(shift_for(fma(step, splat(-15), splat(127))), splat(0.375f)));
    const Floats shift = clamp(min(most, max(least, nearest(shift_for(wanted)))), -8, 7);
    const Floats inverse = div(splat(1), step);
    const Floats origin = negate(mul(fma(shift, splat(4), unshifted), inverse));
    Floats errors[2] = {};
    FINBACK_UNROLL for (int c = 0; c < kBlock; ++c) {
      const Floats miss = sub(fma(load(w[c]), inverse, origin), codes(load(w[c]), inverse, origin));
      errors[c % 2] = fma(miss, miss, errors[c % 2]);
    }
    const Floats error = mul(add(errors[0], errors[1]), mul(step, step));
    const Floats better = clamp(mul(sub(best_error, error), splat(0x1p60f)), 0, 1);
    const Floats byte = fma(shift, splat(16), sub(step, splat(1)));
    best_byte = fma(better, sub(byte, best_byte), best_byte);
    best_error = min(error, best_error);
  }

  // Tries the grids around the one that just covers each block.
  void run() {
    Floats high = load(w[0]), low = high;
    for (const auto& column : w) high = max(high, load(column)), low = min(low, load(column));
    const Floats middle = mul(add(high, low), splat(0.5f));
    // A base shifts only so far, so a block that lies to one side of zero needs a longer step.
    const Floats up = mul(sub(high, splat(base_of(0, 7) + 8)), splat(1 / 7.f));
    const Floats down = mul(sub(splat(base_of(0, -8) + 8), low), splat(1 / 8.f));
    const Floats covering = nearest(max(mul(sub(high, low), splat(1 / 15.f)), max(up, down)));
    for (const float more : {-1.f, 0.f, 1.f}) {
      const Floats step = clamp(add(covering, splat(more)), 1, 16);
      for (const float aside : {-8.f, -4.f, 0.f, 4.f, 8.f}) {
        trial(step, fma(step, splat(-7.5f), add(middle, splat(aside))));
      }
    }
  }
};

// Rounds some superblocks to the stepped format: a code for each weight, a byte for each
// block and an fp16 factor for each superblock. The factor of weights that are not finite is NaN.
void search_steps(const float* w, int superblocks, uint8_t* codes, uint8_t* steps, float* factors) {
  constexpr int kColumns = kSuperblock * kBlock;
  for (int i = 0; i < superblocks; ++i) {
    Floats peak = splat(0), faults = splat(0);
    for (int c = 0; c < kColumns; c += kLanes) {
      peak = max(peak, magnitude(load(w + i * kColumns + c)));
      faults = fma(load(w + i * kColumns + c), splat(0), faults);
    }
    // This rounds up where fp16 is subnormal, or the largest weights would be clipped.
    factors[i] = to_float(to_half(largest(peak) / 127 + 0x1p-25f)) + sum(faults);
  }
  for (int first = 0, blocks = superblocks * kSuperblock; first < blocks; first += kLanes) {
    const int count = lesser(kLanes, blocks - first);
    alignas(64) float scaled[kLanes][kBlock] = {};
    StepSearch search;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float factor = lane < count ? factors[(first + lane) / kSuperblock] : 0;
      for (int c = 0; c < kBlock && factor > 0 && factor < INFINITY; c += kLanes) {
        store(scaled[lane] + c, div(load(w + (first + lane) * kBlock + c), splat(factor)));
      }
      for (int c = 0; c < kBlock; ++c) search.w[c][lane] = scaled[lane][c];
    }
    search.run();
    int8_t bytes[kLanes];
    store(bytes, search.best_byte);
    for (int lane = 0; lane < count; ++lane) {
      const int low = bytes[lane] & 15, high = bytes[lane] >> 4, block = first + lane;
      const float inverse = 1.f / static_cast<float>(step_of(low));
      const Floats origin = splat(static_cast<float>(-base_of(low, high)) * inverse);
      steps[block] = static_cast<uint8_t>(bytes[lane]);
      for (int c = 0; c < kBlock; c += kLanes) {
        store(reinterpret_cast<int8_t*>(codes + block * kBlock + c),
              StepSearch::codes(load(scaled[lane] + c), splat(inverse), origin));
      }
    }
  }
}

}  // namespace
}  // namespace finback
