// NEON with Arm's int8 matrix multiply. See common.h for the contract.
#pragma once

#include "simd/neon.h"

namespace finback {
namespace {

// Eight columns of two rows of activations, times those of four rows of weights. `low` sums the
// 2 x 2 products with the first two of the four, and `high` those with the others.
FINBACK_INLINE void dot_pair(Sums8& low, Sums8& high, const Codes (&w)[2], const Block* x,
                             int column) {
  const int8x16_t inputs = vcombine_s8(vld1_s8(x[0].codes + column), vld1_s8(x[1].codes + column));
  const int32x4_t left = vreinterpretq_s32_s8(w[0]), right = vreinterpretq_s32_s8(w[1]);
  low = vmmlaq_s32(low, inputs, vreinterpretq_s8_s32(vzip1q_s32(left, right)));
  high = vmmlaq_s32(high, inputs, vreinterpretq_s8_s32(vzip2q_s32(left, right)));
}

// Rearranges `dot_pair`'s results into the sums of the first row of activations and of the second.
FINBACK_INLINE void split_rows(Sums8& low, Sums8& high) {
  const Sums8 first = vcombine_s32(vget_low_s32(low), vget_low_s32(high));
  high = vcombine_s32(vget_high_s32(low), vget_high_s32(high));
  low = first;
}

}  // namespace
}  // namespace finback
