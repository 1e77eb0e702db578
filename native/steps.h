// What a plan's steps have in common. `total` is the number of rows that an activation holds.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "kernels/kernels.h"

namespace finback {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void quantize_row(const Kernels& kernels, const Activation& x, int row, int total) {
  if (!x.blocks) return;
  for (int b = 0; b < x.width / kBlock; ++b) {
    kernels.quantize(row_of(x, row) + b * kBlock, x.blocks + b * total + row);
  }
}

// A panel's outputs are exactly one block, so the next product's input is quantised on the spot.
inline void emit(const Kernels& kernels, const Activation& out, int total, int panel, int row,
                 int rows, const float* tile) {
  for (int r = row; r < row + rows; ++r, tile += kPanel) {
    if (out.values) std::copy_n(tile, kPanel, row_of(out, r) + panel * kPanel);
    if (out.blocks) kernels.quantize(tile, out.blocks + panel * total + r);
  }
}

}  // namespace finback
