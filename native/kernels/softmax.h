// Attention's softmax over one span. A row of a draft tree gets exactly the weights that it would
// get in a chain.
#pragma once

#include <bit>

#include "kernels/rows.h"

namespace finback {
namespace {

constexpr int kLongestSpan = kSpan + kTreeRows;     // a span, and a whole tree that begins in it
constexpr size_t kScoreStride = kLongestSpan + 16;  // off a power of two, to spread over cache sets

// The slots that one row attends to, counted from the span's start.
struct Visible {
  int first, end;  // in a tree, `end` is where the span's positions end
  uint64_t path;   // if not 0, the row sees only these of the slots from `root` on
  int root;

  // Calls visit(slot, position) for each slot of the path whose position is in the span.
  template <class Visit>
  FINBACK_INLINE void each_on_path(const Visit& visit) const {
    uint64_t bits = path;
    for (int position = root; bits; ++position, bits &= bits - 1) {
      if (position >= 0 && position < end) visit(root + std::countr_zero(bits), position);
    }
  }
};

// Turns the scores of a span's slots into weights, which are zero outside [first, end).
Softmax weigh_range(float* scores, int first, int end, int length) {
  first = first > 0 ? lesser(first, end) : 0;
  float* const seen = scores + first;
  const float peak = largest(seen, end - first);
  const Softmax softmax{peak, exponentiate(seen, end - first, peak, 1, seen)};
  for (int i = 0; i < first; ++i) scores[i] = 0;
  for (int i = end; i < length; ++i) scores[i] = 0;
  return softmax;
}

// The softmax for a float cache. The scores of a tree's path are moved to their positions and then
// back, so every sum has the terms and the order that it would have in a chain.
Softmax weigh(float* scores, const Visible& visible, int length) {
  if (!visible.path) return weigh_range(scores, visible.first, visible.end, length);
  const int trunk = greater(visible.root, 0);
  int slots[kTreeRows], count = 0;
  visible.each_on_path(
      [&](int slot, int position) { scores[position] = scores[slots[count++] = slot]; });
  const Softmax softmax = weigh_range(scores, visible.first, trunk + count, length);
  while (count--) {
    const float weight = scores[trunk + count];
    scores[trunk + count] = 0;
    scores[slots[count]] = weight;
  }
  return softmax;
}

// 2 to the power x, for x up to 0. Within 4e-6, which is finer than the weights are rounded, and
// exactly zero from -127 down.
FINBACK_INLINE Floats rough_exp2(Floats x) {
  x = max(splat(-127), x);
  const Floats n = nearest(x), r = sub(x, n);
  constexpr float kSeries[] = {0.055906425f, 0.24024098f, 0.69312419f, 1};
  Floats series = splat(0.0095828530f);
  FINBACK_UNROLL for (const float term : kSeries) series = fma(series, r, splat(term));
  return mul(series, pow2(n));
}

// The softmax for an integer cache. Every sum is of integers, and so is exact in any order.
class IntegerSoftmax {
 public:
  // Takes each page's scales. A slot past the end may hold any, even a NaN, so those become zero.
  IntegerSoftmax(const float* const* page_scales, int length) : size_(round_up(length, kPanel)) {
    for (int i = 0; i < size_; i += kPanel, ++page_scales) {
      std::memcpy(key_scales_ + i, *page_scales, kPanel * sizeof(float));
      std::memcpy(value_scales_ + i, *page_scales + kPanel, kPanel * sizeof(float));
    }
    for (int i = length; i < size_; ++i) key_scales_[i] = value_scales_[i] = 0;
    Floats total = splat(0);
    for (int i = 0; i < size_; i += kLanes) total = add(total, load(value_scales_ + i));
    faults_ = 0 * sum(total);
  }

  // Sets the attention mask for the queries of the next row.
  void see(const Visible& visible) {
    const int first = greater(visible.first, 0), end = visible.path ? visible.root : visible.end;
    for (int i = 0; i < size_; ++i) mask_[i] = i >= first && i < end ? 0 : -INFINITY;
    visible.each_on_path(
        [&](int slot, int position) { mask_[slot] = position >= first ? 0 : -INFINITY; });
  }

  // Turns a query's int32 scores into int16 weights up to `top`, in place. Each weight includes its
  // value's scale, and `weight_scale` receives the scale that they share.
  Softmax weigh(float* scores, float query_scale, float top, float& weight_scale) const {
    constexpr float kLog2E = 1.44269504f,
                    kMassUnits = 0x1p16f;  // kSpan of those fit a float exactly
    const int size = size_;
    Floats peaks = splat(-INFINITY);
    for (int i = 0; i < size; i += kLanes) {
      const Floats sums = to_floats(load(reinterpret_cast<const int32_t*>(scores + i)));
      const Floats score =
          fma(sums, mul(load(key_scales_ + i), splat(query_scale)), load(mask_ + i));
      peaks = max(peaks, score);
      store(scores + i, score);
    }
    const float peak = largest(peaks);
    const Floats shift = splat(peak == -INFINITY ? 0 : peak);
    Floats mass = splat(0), heaviest = splat(0);
    for (int i = 0; i < size; i += kLanes) {
      const Floats weight = rough_exp2(mul(sub(load(scores + i), shift), splat(kLog2E)));
      const Floats scaled = mul(weight, load(value_scales_ + i));
      mass = add(mass, nearest(mul(weight, splat(kMassUnits))));
      heaviest = max(heaviest, scaled);
      store(scores + i, scaled);
    }
    const float scale = largest(heaviest) / top;
    const Floats inverse = splat(inverse_of(scale));
    for (int i = 0; i < size; i += kLanes) {
      store(reinterpret_cast<int16_t*>(scores) + i, mul(load(scores + i), inverse));
    }
    weight_scale = scale + faults_;
    return {peak, sum(mass) / kMassUnits};
  }

 private:
  const int size_;
  float faults_;  // NaN if a value is not finite, which integers could not propagate
  alignas(64) float key_scales_[kLongestSpan], value_scales_[kLongestSpan], mask_[kLongestSpan];
};

}  // namespace
}  // namespace finback
