// The integer dot products of one tile with some rows of activations. They are exact in any order.
#pragma once

#include "simd/simd.h"

namespace finback {
namespace {

// Half the registers hold sums: for many rows and few vectors, or the other way round.
constexpr int kSums = kRegisters / 2, kRegisterRows = kSums / 2;

constexpr int vectors_for(int rows) {
  return lesser(kPanelVectors, rows * 8 <= kSums ? 8 : rows * 4 <= kSums ? 4 : 2);
}

// `add_dots` for a matrix instruction that takes two rows and eight columns at once, as i8mm's
// does.
template <int Columns, class Weights, class Sums, int Rows, int Vectors>
FINBACK_INLINE void dot_pairs(Sums (&sums)[Rows][Vectors], const Weights& w, const Block* x,
                              int lane, int start) {
  FINBACK_UNROLL for (int i = 0; i < Columns; i += 8) {
    Codes codes[Vectors][2];
    FINBACK_UNROLL for (int v = 0; v < 2 * Vectors; ++v) {
      codes[v / 2][v % 2] = w.codes(start + i + v % 2 * 4, lane + v / 2 * kLanes);
    }
    FINBACK_UNROLL for (int r = 0; r < Rows; r += 2) {
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
        dot_pair(sums[r][v], sums[r + 1][v], codes[v], x + r, start + i);
      }
    }
  }
}

// Adds the products of `Columns` columns from `start` on, for the outputs from `lane` on. Codes
// have `Bits` bits after any lookup. The sums can be read only after `end_dots`.
template <int Bits, int Columns, class Weights, class Sums, int Rows, int Vectors>
FINBACK_INLINE void add_dots(Sums (&sums)[Rows][Vectors], const Weights& w, const Block* x,
                             int lane, int start = 0) {
  if constexpr (kMatrixUnits && Rows % 2 == 0) return dot_pairs<Columns>(sums, w, x, lane, start);
  // How many columns dot4 can sum without overflow.
  constexpr int kRun = kShortSums && Bits < 8 ? lesser(Columns, 512 >> Bits) : Columns;
  constexpr int kSteps = kRun == 8 ? 2 : 1;  // a run this short is fastest in one step
  [[maybe_unused]] Sums4 runs[Rows][Vectors];
  FINBACK_UNROLL for (int i = 0; i < Columns; i += 4 * kSteps) {
    Codes codes[kSteps][Vectors];
    FINBACK_UNROLL for (int n = 0; n < kSteps * Vectors; ++n) {
      codes[n / Vectors][n % Vectors] =
          w.codes(start + i + n / Vectors * 4, lane + n % Vectors * kLanes);
    }
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      FINBACK_UNROLL for (int step = 0, c = i; step < kSteps; ++step, c += 4) {
        const auto inputs = broadcast(x[r].codes, start + c);
        FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
          if constexpr (Bits == 8 || !kShortSums) {
            sums[r][v] = dot8(sums[r][v], codes[step][v], inputs);
          } else {
            runs[r][v] = dot4(c % kRun ? runs[r][v] : Sums4{}, codes[step][v], inputs);
            if ((c + 4) % kRun) continue;
            if constexpr (Weights::kLayout.code == Code::kStepped) {
              sums[r][v] = widen(sums[r][v], runs[r][v], w.steps(lane + v * kLanes));
            } else {
              sums[r][v] = widen(sums[r][v], runs[r][v]);
            }
          }
        }
      }
    }
  }
}

template <class Sums, int Rows, int Vectors>
FINBACK_INLINE void end_dots([[maybe_unused]] Sums (&sums)[Rows][Vectors]) {
  if constexpr (kMatrixUnits && Rows % 2 == 0) {
    FINBACK_UNROLL for (int r = 0; r < Rows; r += 2) {
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) split_rows(sums[r][v], sums[r + 1][v]);
    }
  }
}

}  // namespace
}  // namespace finback
