// The inner loop for weights that need no unpacking: float matrices, and the KV cache.
#pragma once

#include <type_traits>

#include "kernels/streams.h"

namespace finback {
namespace {

template <class T>
constexpr bool kIsPair = false;
template <class Integer>
constexpr bool kIsPair<Pair<Integer>> = true;

// out[row][32] += x[row][k] * w[k][32], one k after the other. Where w holds pairs of integers, x
// holds pairs of int16 and the sums are int32.
template <class T>
struct PanelMatmul {
  using Input = std::conditional_t<kIsPair<T>, Pair<int16_t>, float>;
  using Sum = std::conditional_t<kIsPair<T>, int32_t, float>;

  // w lies in pieces of `piece_depth`. While one is read, the one `ahead` of it is prefetched.
  const T* const* pieces;
  int ahead, piece_depth, depth;
  const Input* x;
  size_t x_stride;
  Sum* out;
  size_t out_stride;
  bool from_zero = false;  // whether to overwrite `out` instead of adding to it

  // Three quarters of the registers hold sums, but Clang spills unless it has some to spare.
#if defined(__clang__)
  static constexpr int kSums = kRegisters * 3 / 4 - 1;
#else
  static constexpr int kSums = kRegisters * 3 / 4;
#endif
  static constexpr int kRows = kSums < kPanelVectors ? 1 : lesser(8, kSums / kPanelVectors);

  template <int Rows = kRows>
  FINBACK_NOINLINE void run(int rows, int row = 0) const {
    for (; row + Rows <= rows; row += Rows) in_registers<Rows>(row, rows);
    if constexpr (Rows > 1) {
      if (row < rows) run<Rows - 1>(rows, row);
    }
  }

  template <int Rows>
  FINBACK_INLINE void in_registers(int row, int rows) const {
    Sum* outputs = out + row * out_stride;
    decltype(load(outputs)) sums[Rows][kPanelVectors] = {};
    if (!from_zero) {
      FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
        FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = load(outputs + r * out_stride + v * kLanes);
        }
      }
    }
    // Each group of rows prefetches its share of a piece, so that memory is never idle.
    const size_t share = piece_depth * kPanel * row / rows, pace = ceil_div(kPanel * Rows, rows);
    const Input* inputs = x + row * x_stride;
    for (int piece = 0, left = depth; left > 0; ++piece, left -= piece_depth) {
      const T *w = pieces[piece], *upcoming = pieces[piece + ahead] + share;
      const T* const end = w + lesser(left, piece_depth) * kPanel;
      for (; w < end; w += kPanel, upcoming += pace, ++inputs) {
        prefetch<kPanel * sizeof(T)>(upcoming);
        decltype(splat(Input{})) factors[Rows];
        FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
          factors[r] = splat(read<Input>(inputs + r * x_stride));
        }
        FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const auto weights = load(w + v * kLanes);
          FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
            sums[r][v] = fma(factors[r], weights, sums[r][v]);
          }
        }
      }
    }
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        store(outputs + r * out_stride + v * kLanes, sums[r][v]);
      }
    }
  }
};

template <class T>
void float_matmul(const GroupTiles& tiles, int width, const float* x, int rows, float* out) {
  // Few rows are bound by memory, and switch panels often. For many rows, a piece stays in L1.
  const int depth = rows <= PanelMatmul<T>::kRows ? 16 : 128;
  for (int k = 0; k < width; k += depth) {
    for (int s = 0; s < tiles.count; ++s) {
      const T* w = reinterpret_cast<const T*>(tiles[s]) + k * kPanel;
      const T* pieces[] = {w, w + tiles.prefetch_distance / sizeof(T)};
      const PanelMatmul<T> matmul{.pieces = pieces,
                                  .ahead = 1,
                                  .piece_depth = depth,
                                  .depth = lesser(depth, width - k),
                                  .x = x + k,
                                  .x_stride = static_cast<size_t>(width),
                                  .out = out + s * rows * kPanel,
                                  .out_stride = kPanel};
      matmul.run(rows);
    }
  }
}

}  // namespace
}  // namespace finback
