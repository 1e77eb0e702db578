// The inner loop for float weights, and for attention.
#pragma once

#include "kernels/streams.h"

namespace finback {
namespace {

// out[row][32] += x[row][k] * w[k][32], one k after the other.
template <class T>
struct FloatMatmul {
  const T* w;
  const T* upcoming;  // as many values as `w` has, to be prefetched meanwhile
  int depth;
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;

  // Three quarters of the registers hold sums, but Clang spills unless it has some to spare.
#if defined(__clang__)
  static constexpr int kSums = kRegisters * 3 / 4 - 1;
#else
  static constexpr int kSums = kRegisters * 3 / 4;
#endif
  static constexpr int kRows = kSums < kPanelVectors ? 1 : lesser(8, kSums / kPanelVectors);

  template <int Rows = kRows>
  void run(int rows, int row = 0) const {
    for (; row + Rows <= rows; row += Rows) in_registers<Rows>(row, rows);
    if constexpr (Rows > 1) {
      if (row < rows) run<Rows - 1>(rows, row);
    }
  }

  template <int Rows>
  FINBACK_INLINE void in_registers(int row, int rows) const {
    const float* inputs = x + row * x_stride;
    float* outputs = out + row * out_stride;
    Floats sums[Rows][kPanelVectors];
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = load(outputs + r * out_stride + v * kLanes);
      }
    }
    // Each group of rows fetches its share of what is upcoming, so that memory is never idle.
    const T* ahead = upcoming + depth * kPanel * row / rows;
    const size_t pace = ceil_div(kPanel * Rows, rows);
    for (size_t k = 0, end = depth; k < end; ++k, ahead += pace) {
      prefetch<kPanel * sizeof(T)>(ahead);
      Floats factors[Rows];
      FINBACK_UNROLL for (int r = 0; r < Rows; ++r) factors[r] = splat(inputs[r * x_stride + k]);
      FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats weights = load(w + k * kPanel + v * kLanes);
        FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = fma(factors[r], weights, sums[r][v]);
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
void float_matmul(GroupTiles tiles, int width, const float* x, int rows, float* out) {
  // Few rows wait for memory, and change panels often. For many, a piece stays in the first cache.
  const int depth = rows <= FloatMatmul<T>::kRows ? 16 : 128;
  for (int k = 0; k < width; k += depth) {
    for (int s = 0; s < tiles.count; ++s) {
      const T* w = reinterpret_cast<const T*>(tiles[s]) + k * kPanel;
      const T* upcoming = w + kPrefetchDistance / sizeof(T);
      const FloatMatmul<T> matmul{w,
                                  upcoming,
                                  lesser(depth, width - k),
                                  x + k,
                                  static_cast<size_t>(width),
                                  out + s * rows * kPanel,
                                  kPanel};
      matmul.run(rows);
    }
  }
}

}  // namespace
}  // namespace finback
