// Helpers for a plan's steps. `total` is always the number of rows that an activation holds.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/kernels.h"
#include "pool.h"

namespace finback {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Quantises the block that begins at `column`, for `rows` rows whose values are contiguous.
inline void quantize_blocks(const Kernels& kernels, const Activation& x, int total, int row,
                            int rows, int column, const float* values) {
  kernels.quantize(values, rows, x.factors ? x.factors + column : nullptr,
                   x.blocks + column / kBlock * total + row);
}

// Quantises `columns` columns of one row, from column `first`, which begins a block.
inline void quantize(const Kernels& kernels, const Activation& x, int total, int row, int first,
                     int columns) {
  for (int c = first; c < first + columns && x.blocks; c += kBlock) {
    quantize_blocks(kernels, x, total, row, 1, c, row_of(x, row) + c);
  }
}

inline void quantize_row(const Kernels& kernels, const Activation& x, int row, int total) {
  quantize(kernels, x, total, row, 0, x.width);
}

// An output that threads write head by head. Where a head is whole blocks, its own thread quantises
// it. Otherwise heads share blocks, and that has to wait until all are written.
struct HeadOutput {
  const Kernels& kernels;
  const Activation& out;
  int total, size;

  float* of(int row, int head) const { return row_of(out, row) + head * size; }
  void written(int row, int head) const {
    if (size % kBlock == 0) quantize(kernels, out, total, row, head * size, size);
  }
  void all_written(Pool& pool) const {
    if (!out.blocks || size % kBlock == 0) return;
    pool.run(total, [&](int row, int) { quantize_row(kernels, out, row, total); });
  }
};

// The product of some rows and a group of panels, laid out as `Kernels::matmul` writes it.
struct Outputs {
  Outputs(const Kernels& kernels, const Matrix& w, Panels panels, const Activation& x, int total,
          int row)
      : panels(panels), row(row), rows(std::min(kTileRows, total - row)) {
    kernels.matmul(w, panels, x, total, row, rows, values);
    for (int i = 0; i < size() && w.gain != 1; ++i) values[i] *= w.gain;
  }

  int size() const { return panels.count * rows * kPanel; }

  // Calls visit(panel, its 32 values for each row).
  template <class Visit>
  void each_panel(const Visit& visit) {
    for (int index = 0; index < panels.count; ++index)
      visit(panels[index], values + index * rows * kPanel);
  }

  // Calls visit(row, panel, its 32 values).
  template <class Visit>
  void each(const Visit& visit) {
    each_panel([&](int panel, float* lines) {
      for (int r = 0; r < rows; ++r) visit(row + r, panel, lines + r * kPanel);
    });
  }

  // A panel's outputs are exactly one block, so the next matmul's input is quantised on the spot.
  void emit(const Kernels& kernels, const Activation& out, int total) {
    each_panel([&](int panel, const float* lines) {
      for (int r = 0; out.values && r < rows; ++r) {
        std::memcpy(row_of(out, row + r) + panel * kPanel, lines + r * kPanel,
                    kPanel * sizeof(float));
      }
      if (out.blocks) quantize_blocks(kernels, out, total, row, rows, panel * kPanel, lines);
    });
  }

  const Panels panels;
  const int row, rows;
  alignas(64) float values[kTileFloats];
};

}  // namespace finback
