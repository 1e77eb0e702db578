// The inner loop for quantised weights with a float scale in each block. Activations have 8 bits.
#pragma once

#include "kernels/integer_dot.h"
#include "kernels/streams.h"
#include "kernels/tile.h"

namespace finback {
namespace {

// out[row][32] += x[row] * one tile. A group's integer sums are exact in any order, so however the
// rows are taken, each output gets the same float operations.
template <class Weights>
struct IntegerMatmul {
  const Weights w;
  const Block* x;
  float* __restrict out;

  static constexpr Layout kLayout = Weights::kLayout;
  static constexpr Code kCode = kLayout.code;
  static constexpr int kColumns = kBlock / kLayout.groups;
  // The bits of a code after any lookup.
  static constexpr int kBits = kCode == Code::kLookup ? kLayout.table_bits
                               : kCode == Code::kE2m1 ? 5
                                                      : kLayout.bits;
  // The middle code is split into the part that unpacking leaves in and the part that it subtracts.
  static constexpr float kLeft = kBits < 8 ? 1 << (kBits - 1) : kCentredBytes ? 0 : 128;
  static constexpr float kTaken = kBits < 8 ? 0 : 128 - kLeft;

  // Takes `Rows` rows at a time, and the rest in smaller groups: of 3 too, if `kThrees`.
  template <bool kThrees, int Rows = kRegisterRows>
  FINBACK_INLINE void run(int rows, int row = 0) const {
    for (; row + Rows <= rows; row += Rows) across_panel<Rows>(row);
    if constexpr (Rows > 1) {
      if (row < rows)
        run<kThrees, (kThrees && Rows == 4 ? 3 : Rows == 3 ? 2 : Rows / 2)>(rows, row);
    }
  }

  template <int Rows>
  FINBACK_INLINE void across_panel(int row) const {
    constexpr int kVectors = vectors_for(Rows);
    FINBACK_ROLLED for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      FINBACK_UNROLL for (int group = 0; group < kLayout.groups; ++group) {
        FINBACK_RELOAD;
        Sums8 sums[Rows][kVectors] = {};
        add_dots<kBits, kColumns>(sums, w, x + row, first, group * kColumns);
        end_dots(sums);
        scale(sums, row, first, group);
      }
    }
  }

  template <int Rows, int Vectors>
  FINBACK_INLINE void scale(const Sums8 (&sums)[Rows][Vectors], int row, int first,
                            int group) const {
    // These are read once, since the compiler must assume that a store to `out` changes them.
    Floats scales[Vectors], shifts[Vectors] = {};
    FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
      scales[v] = w.scales(group, first + v * kLanes);
      if constexpr (kCode == Code::kZeroPoint) {
        shifts[v] = mul(sub(w.shifts(group, first + v * kLanes), splat(kTaken)), splat(0.125f));
      } else if constexpr (kCode == Code::kMinimum) {
        shifts[v] = mul(w.shifts(group, first + v * kLanes), splat(-0.125f));
      }
    }
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats step = splat(x[row + r].scale), offset = offset_of(x[row + r], group);
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* outputs = out + (row + r) * kPanel + first + v * kLanes;
        Floats total = load(outputs);
        if constexpr (kCode == Code::kMinimum) total = fma(shifts[v], offset, total);
        store(outputs, fma(centred(finish(sums[r][v]), step, offset, shifts[v]), scales[v], total));
      }
    }
  }

  FINBACK_INLINE static Floats offset_of(const Block& block, int group) {
    if (kLayout.groups == 1) return splat(block.offset);
    return group ? sub(splat(block.offset), splat(block.low_offset)) : splat(block.low_offset);
  }

  // Returns the sums times the activations' scale, with the weights' zero points subtracted.
  FINBACK_INLINE static Floats centred(Floats sums, Floats step, Floats offset, Floats eighths) {
    if constexpr (kCode == Code::kE2m1) {
      return fma(sums, mul(step, splat(0.5f)), mul(offset, splat(0.75f)));
    } else if constexpr (kCode == Code::kZeroPoint) {
      return fma(sums, step, mul(eighths, offset));
    } else if constexpr (kCode == Code::kMinimum || kLeft == 0) {
      return mul(sums, step);
    } else {
      return fma(sums, step, kLeft == 8 ? offset : mul(splat(kLeft / 8), offset));
    }
  }
};

template <Format F, bool kKeep>
FINBACK_NOINLINE void integer_tiles(const GroupTiles& tiles, const Matrix& w, const int8_t* table,
                                    const Block* x, int total_rows, int rows, float* out,
                                    Unpacked& kept) {
  constexpr size_t kTileBytes = tile_bytes(F), kFactorBytes = factor_bytes(F);
  size_t offset = 0, factors = 0;
  for (int b = 0; b < w.blocks; ++b, x += total_rows) {
    if (kFactorBytes && b % kSuperblock == 0) {
      for (int s = 0; s < tiles.count; ++s) {
        prefetch<kFactorBytes>(tiles[s] + offset + tiles.prefetch_distance);
      }
      factors = offset, offset += kFactorBytes;
    }
    for (int part = 0; part < w.parts; ++part, offset += kTileBytes) {
      for (int s = 0; s < tiles.count; ++s) {
        const Tile<F> tile{tiles[s] + offset, reinterpret_cast<const Half*>(tiles[s] + factors),
                           table};
        prefetch<kTileBytes>(tile.data + tiles.prefetch_distance);
        float* sums = out + s * rows * kPanel;
        if constexpr (kKeep) {
          IntegerMatmul<KeptTile<F, true>>{{tile, kept}, x, sums}
              .template across_panel<kRegisterRows>(0);
          IntegerMatmul<KeptTile<F, false>>{{tile, kept}, x, sums}.template run<false>(
              rows, kRegisterRows);
        } else {
          IntegerMatmul<Tile<F>>{tile, x, sums}.template run<true>(rows);
        }
      }
    }
  }
}

template <Format F>
void integer_matmul(const GroupTiles& tiles, const Matrix& w, const Block* x, int total_rows,
                    int rows, float* out) {
  constexpr Layout kLayout = layout_of(F);
  Unpacked kept;  // declared here, or the compiler would try to keep it in registers
  int8_t table[16] = {};
  for (int i = 0; i < 16 && kLayout.code == Code::kLookup; ++i) {
    table[i] = static_cast<int8_t>(w.table[i] + static_cast<int>(IntegerMatmul<Tile<F>>::kLeft));
  }
  if constexpr (kLayout.bits < 8) {
    if (rows > kRegisterRows)
      return integer_tiles<F, true>(tiles, w, table, x, total_rows, rows, out, kept);
  }
  integer_tiles<F, false>(tiles, w, table, x, total_rows, rows, out, kept);
}

}  // namespace
}  // namespace finback
