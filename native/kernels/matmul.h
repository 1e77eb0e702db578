// A few panels of weights times some rows of activations. Decode and prefill share these loops.
#pragma once

#include "kernels/integer_matmul.h"
#include "kernels/panel_matmul.h"
#include "kernels/stepped_matmul.h"

namespace finback {
namespace {

template <Format F = Format::kInt8>
FINBACK_INLINE void any_integer_matmul(const GroupTiles& tiles, const Matrix& w, const Block* x,
                                       int total_rows, int rows, float* out) {
  if constexpr (F == Format::kInt4Steps) {
    static_assert(static_cast<int>(F) + 1 == kFormats);
    stepped_matmul(tiles, w, x, total_rows, rows, out);
  } else {
    if (w.format == F) return integer_matmul<F>(tiles, w, x, total_rows, rows, out);
    any_integer_matmul<Format(static_cast<int>(F) + 1)>(tiles, w, x, total_rows, rows, out);
  }
}

// out[panel][rows][32] = rows `row`... of x, times these panels of w.
void matmul(const Matrix& w, const Panels& panels, const Activation& x, int total_rows, int row,
            int rows, float* out) {
  const size_t bytes = panel_bytes(w);
  const GroupTiles tiles{w.tiles + panels.first * bytes, panels.stride * bytes, panels.count,
                         panels.prefetch_distance};
  std::memset(out, 0, panels.count * rows * kPanel * sizeof(float));
  if (is_quantized(w.format))
    return any_integer_matmul(tiles, w, x.blocks + row, total_rows, rows, out);
  const auto floats = w.format == Format::kFp32   ? float_matmul<float>
                      : w.format == Format::kFp16 ? float_matmul<Half>
                                                  : float_matmul<BFloat>;
  floats(tiles, x.width, row_of(x, row), rows, out);
}

// Measures memory bandwidth: adds up some runs of `size` floats each, and does nothing else.
float stream(const float* x, Panels runs, int size) {
  constexpr int kTurn = 4 * kPanel;  // about a tile's bytes
  Floats totals[kPanelVectors] = {};
  for (int i = 0; i + kTurn <= size; i += kTurn) {
    for (int s = 0; s < runs.count; ++s) {
      const float* values = x + static_cast<size_t>(runs[s]) * size + i;
      prefetch<kTurn * sizeof(float)>(values + runs.prefetch_distance / sizeof(float));
      FINBACK_UNROLL for (int v = 0; v < kTurn / kLanes; ++v) {
        totals[v % kPanelVectors] = add(totals[v % kPanelVectors], load(values + v * kLanes));
      }
    }
  }
  float total = 0;
  for (const Floats& part : totals) total += sum(part);
  return total;
}

}  // namespace
}  // namespace finback
