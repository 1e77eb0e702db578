// A few panels of weights times some rows of activations. Decode and prefill share these loops.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace finback {
namespace {

// Hardware prefetchers stop at page ends and leave a core well short of its share of bandwidth.
constexpr size_t kPrefetchDistance = 1024;  // bytes, in each panel
constexpr size_t kLine = 64;

template <size_t Bytes>
FINBACK_INLINE void prefetch(const void* address) {
  FINBACK_UNROLL for (size_t i = 0; i < Bytes; i += kLine) {
    FINBACK_PREFETCH(static_cast<const char*>(address) + i);
  }
}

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

// The first tile of each panel of a group.
struct GroupTiles {
  const uint8_t* first;
  size_t stride;
  int count;

  const uint8_t* operator[](int index) const { return first + index * stride; }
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

// Twice each e2m1 value, plus 12: whole numbers without a sign, as nibbles are.
constexpr uint8_t kE2m1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// One tile of integer weights, unpacked as it is read.
template <class Traits>
struct Tile {
  const uint8_t* data;

  static constexpr bool kMxfp4 = Traits::kFormat == Format::kMxfp4;
  static constexpr bool kNarrow = Traits::kBits < 8, kZeros = Traits::kZeros;
  static constexpr int kBits = Traits::kBits, kLowBits = kBits < 4 ? 2 : 4;

  FINBACK_INLINE Codes codes(int column, int lane) const {
    if constexpr (kBits == 8) {
      return bytes(data + column * kPanel + 4 * lane);
    } else if constexpr (kBits == 4) {
      const uint8_t* packed = data + column / 8 * 4 * kPanel + 4 * lane;
      const Codes nibbles = column % 8 ? high_nibbles(packed) : low_nibbles(packed);
      return kMxfp4 ? lookup(kE2m1, nibbles) : nibbles;
    } else {
      return either(plane<0, kLowBits>(column, lane),
                    plane<kLowBits, kBits - kLowBits>(column, lane));
    }
  }

  // So many bits of each code, from bit `First` on, in their place.
  template <int First, int Bits>
  FINBACK_INLINE Codes plane(int column, int lane) const {
    const int bit = column / 4 * Bits;
    const uint8_t* packed = data + (First + bit / 8) * 4 * kPanel + 4 * lane;
    return bit_field(packed, bit % 8 - First, ((1 << Bits) - 1) << First);
  }

  // The zero points follow the scales, from kPanel on.
  FINBACK_INLINE Floats scales(int lane) const {
    using Scale = typename Traits::Scale;
    return load(reinterpret_cast<const Scale*>(data + kPanel * Traits::kCodeBytes) + lane);
  }
};

// The same, unpacked once. The first rows keep what they unpack, so that the stores hide among
// their arithmetic, and the other rows read that.
using UnpackedCodes = Codes[kBlock / 4][kPanelVectors];
template <class Traits, bool kFirst>
struct Unpacked : Tile<Traits> {
  UnpackedCodes& kept;

  FINBACK_INLINE Codes codes(int column, int lane) const {
    Codes& codes = kept[column / 4][lane / kLanes];
    if (kFirst) codes = Tile<Traits>::codes(column, lane);
    return codes;
  }
};

// out[row][32] += x[row] * one tile. A block's integer sums are exact in any order, so however the
// rows are grouped, each output takes the same two float operations for each block.
template <class Weights>
struct IntegerMatmul {
  const Weights w;
  const Block* x;
  float* __restrict out;

  static constexpr bool kMxfp4 = Weights::kMxfp4, kNarrow = Weights::kNarrow;
  // Of a symmetric block's zero point, what unpacking leaves in the codes and what it takes off.
  static constexpr float kLeft = kNarrow ? 1 << (Weights::kBits - 1) : kCentredBytes ? 0 : 128;
  static constexpr float kTaken = kNarrow ? 0 : 128 - kLeft;
  // The columns that dot4 can sum. MXFP4's codes have 5 bits, once they are looked up.
  static constexpr int kRun = kMxfp4 || Weights::kBits == 5 ? 16 : Weights::kBits == 6 ? 8 : kBlock;
  // Half the registers hold sums: for many rows and few vectors, or the other way round.
  static constexpr int kSums = kRegisters / 2, kRows = kSums / 2;

  template <int Rows = kRows>
  FINBACK_INLINE void run(int rows, int row = 0) const {
    constexpr int kVectors = lesser(kPanelVectors, Rows * 8 <= kSums   ? 8
                                                   : Rows * 4 <= kSums ? 4
                                                                       : 2);
    for (; row + Rows <= rows; row += Rows) {
      FINBACK_RELOAD;
      FINBACK_UNROLL for (int first = 0; first < kPanel; first += kVectors * kLanes) {
        in_registers<Rows, kVectors>(row, first);
      }
    }
    if constexpr (Rows > 1) {
      if (row < rows) run<(Rows > 4 ? Rows / 2 : Rows - 1)>(rows, row);
    }
  }

  template <int Rows, int Vectors>
  FINBACK_INLINE void in_registers(int row, int first) const {
    Sums4 narrow_sums[Rows][Vectors] = {};
    Sums8 byte_sums[Rows][Vectors] = {};
    Floats earlier[Rows][Vectors];
    FINBACK_UNROLL for (int column = 0; column < kBlock; column += 4) {
      Codes codes[Vectors];
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) codes[v] =
          w.codes(column, first + v * kLanes);
      FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto inputs = broadcast(x[row + r].codes, column);
        FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
          if (column > 0 && column % kRun == 0) {
            const Floats run = finish4(narrow_sums[r][v]);
            earlier[r][v] = column == kRun ? run : add(earlier[r][v], run);
            narrow_sums[r][v] = Sums4{};
          }
          if constexpr (kNarrow) {
            narrow_sums[r][v] = dot4(narrow_sums[r][v], codes[v], inputs);
          } else {
            byte_sums[r][v] = dot8(byte_sums[r][v], codes[v], inputs);
          }
        }
      }
    }
    // Read once, since for all that the compiler knows, a store to `out` may change them.
    Floats scales[Vectors];
    FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = w.scales(first + v * kLanes);
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(x[row + r].scale), offset = splat(x[row + r].offset);
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
        const int lane = first + v * kLanes;
        Floats sums = kNarrow ? finish4(narrow_sums[r][v]) : finish8(byte_sums[r][v]);
        sums = centred(kRun < kBlock ? add(sums, earlier[r][v]) : sums, scale, offset, lane);
        float* outputs = out + (row + r) * kPanel + lane;
        store(outputs, fma(sums, scales[v], load(outputs)));
      }
    }
  }

  // The sums in the activations' scale, with the weights' zero points taken off.
  FINBACK_INLINE Floats centred(Floats sums, Floats scale, Floats offset, int lane) const {
    if constexpr (kMxfp4) {
      return fma(sums, mul(scale, splat(0.5f)), mul(offset, splat(0.75f)));
    } else if constexpr (Weights::kZeros) {
      const Floats eighths = mul(sub(w.scales(kPanel + lane), splat(kTaken)), splat(0.125f));
      return fma(sums, scale, mul(eighths, offset));
    } else if constexpr (kLeft == 0) {
      return mul(sums, scale);
    } else {
      return fma(sums, scale, kLeft == 8 ? offset : mul(splat(kLeft / 8), offset));
    }
  }
};

template <class Traits, bool kKeep>
FINBACK_NOINLINE void integer_tiles(GroupTiles tiles, const Matrix& w, const Block* x,
                                    int total_rows, int rows, float* out, UnpackedCodes& kept) {
  size_t offset = 0;
  for (int b = 0; b < w.blocks; ++b, x += total_rows) {
    for (int part = 0; part < w.parts; ++part, offset += kPanel * Traits::kBlockBytes) {
      for (int s = 0; s < tiles.count; ++s) {
        const Tile<Traits> tile{tiles[s] + offset};
        prefetch<kPanel * Traits::kBlockBytes>(tile.data + kPrefetchDistance);
        float* sums = out + s * rows * kPanel;
        if constexpr (kKeep) {
          using First = IntegerMatmul<Unpacked<Traits, true>>;
          First{{tile, kept}, x, sums}.run(First::kRows);
          IntegerMatmul<Unpacked<Traits, false>>{{tile, kept}, x, sums}.run(rows, First::kRows);
        } else {
          IntegerMatmul<Tile<Traits>>{tile, x, sums}.run(rows);
        }
      }
    }
  }
}

template <class Traits>
void integer_matmul(GroupTiles tiles, const Matrix& w, const Block* x, int total_rows, int rows,
                    float* out) {
  UnpackedCodes kept;  // were it the loop's own, a compiler would try to hold it in registers
  if constexpr (Tile<Traits>::kNarrow) {
    if (rows > IntegerMatmul<Tile<Traits>>::kRows)
      return integer_tiles<Traits, true>(tiles, w, x, total_rows, rows, out, kept);
  }
  integer_tiles<Traits, false>(tiles, w, x, total_rows, rows, out, kept);
}

// out[panel][rows][32] = rows `row`... of x, times these panels of w.
void matmul(const Matrix& w, Panels panels, const Activation& x, int total_rows, int row, int rows,
            float* out) {
  const size_t bytes = panel_bytes(w);
  const GroupTiles tiles{w.tiles + panels.first * bytes, panels.stride * bytes, panels.count};
  std::memset(out, 0, panels.count * rows * kPanel * sizeof(float));
  with_traits(w.format, [&]<class Traits>(Traits) {
    if constexpr (Traits::kQuantized) {
      integer_matmul<Traits>(tiles, w, x.blocks + row, total_rows, rows, out);
    } else {
      float_matmul<typename Traits::Number>(tiles, x.width, row_of(x, row), rows, out);
    }
  });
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
