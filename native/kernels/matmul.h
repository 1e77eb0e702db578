// A few panels of weights times some rows of activations. Decode and prefill share these loops.
#pragma once

#include "kernels/float_matmul.h"
#include "kernels/integer_matmul.h"

namespace finback {
namespace {

template <Format F = Format::kInt8>
FINBACK_INLINE void any_integer_matmul(GroupTiles tiles, const Matrix& w, const Block* x,
                                       int total_rows, int rows, float* out) {
  if (w.format == F) return integer_matmul<F>(tiles, w, x, total_rows, rows, out);
  if constexpr (static_cast<int>(F) + 1 < kFormats) {
    any_integer_matmul<Format(static_cast<int>(F) + 1)>(tiles, w, x, total_rows, rows, out);
  }
}

// out[panel][rows][32] = rows `row`... of x, times these panels of w.
void matmul(const Matrix& w, Panels panels, const Activation& x, int total_rows, int row, int rows,
            float* out) {
  const size_t bytes = panel_bytes(w);
  const GroupTiles tiles{w.tiles + panels.first * bytes, panels.stride * bytes, panels.count};
  std::memset(out, 0, panels.count * rows * kPanel * sizeof(float));
  if (is_quantized(w.format))
    return any_integer_matmul(tiles, w, x.blocks + row, total_rows, rows, out);
  const auto floats = w.format == Format::kFp32   ? float_matmul<float>
                      : w.format == Format::kFp16 ? float_matmul<Half>
                                                  : float_matmul<BFloat>;
  floats(tiles, x.width, row_of(x, row), rows, out);
}

// The bandwidth probe: adds up so many floats from each of four runs, and does no other work.
float stream(const float* x, size_t stride, int size) {
  Floats totals[kPanelVectors] = {};
  for (const float* end = x + size / kPanel * kPanel; x < end; x += kPanel) {
    FINBACK_UNROLL for (int s = 0; s < kGroupPanels; ++s) {
      prefetch<kPanel * sizeof(float)>(x + s * stride + kPrefetchDistance / sizeof(float));
      FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        totals[v] = add(totals[v], load(x + s * stride + v * kLanes));
      }
    }
  }
  float total = 0;
  for (const Floats& part : totals) total += sum(part);
  return total;
}

}  // namespace
}  // namespace finback
