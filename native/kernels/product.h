// One panel of weights times some rows of activations. Decode and prefill share these loops.
#pragma once

#include <type_traits>

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace finback {
namespace {

// Hardware prefetchers stop at page ends and leave a core well short of its share of bandwidth.
constexpr size_t kPrefetchDistance = 2048;
constexpr size_t kLine = 64;

template <size_t Bytes>
FINBACK_INLINE void prefetch(const void* address) {
  FINBACK_UNROLL for (size_t i = 0; i < Bytes; i += kLine) {
    FINBACK_PREFETCH(static_cast<const char*>(address) + i);
  }
}

// out[row][32] += x[row][k] * w[k][32], one k after the other.
template <class T>
struct FloatProduct {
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
void float_product(const uint8_t* tiles, int blocks, const float* x, int rows, float* out) {
  constexpr int kDepth = 128;  // so many columns stay in the first cache while all rows pass
  const int width = blocks * kBlock;
  for (int k = 0; k < width; k += kDepth) {
    const T* w = reinterpret_cast<const T*>(tiles) + k * kPanel;
    const FloatProduct<T> product{
        w,     w + kPrefetchDistance / sizeof(T), lesser(kDepth, width - k),
        x + k, static_cast<size_t>(width),        out,
        kPanel};
    product.run(rows);
  }
}

// Twice each e2m1 value, plus 12: whole numbers without a sign, as nibbles are.
constexpr uint8_t kE2m1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// out[row][32] += x[row] * one tile. A block's integer sums are exact in any order, so however the
// rows are grouped, each output takes the same two float operations for each block.
template <Format kFormat>
struct IntegerProduct {
  const uint8_t* tile;
  const Block* x;
  float* __restrict out;

  static constexpr bool kMicro = kFormat == Format::kMxfp4;
  static constexpr bool kNibbles = kFormat != Format::kInt8 && kFormat != Format::kInt8Zeros;
  static constexpr bool kZeros = kFormat == Format::kInt4Zeros || kFormat == Format::kInt8Zeros;
  // Of a symmetric block's zero point, what unpacking leaves in the codes and what it takes off.
  static constexpr float kLeft = kNibbles ? 8 : kCentredBytes ? 0 : 128;
  static constexpr float kTaken = kNibbles ? 0 : 128 - kLeft;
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

  FINBACK_INLINE Codes unpack(int column, int lane) const {
    if (!kNibbles) return bytes(tile + column * kPanel + 4 * lane);
    const uint8_t* packed = tile + column / 8 * 4 * kPanel + 4 * lane;
    const Codes nibbles = column % 8 ? high_nibbles(packed) : low_nibbles(packed);
    return kMicro ? lookup(kE2m1, nibbles) : nibbles;
  }

  template <int Rows, int Vectors>
  FINBACK_INLINE void in_registers(int row, int first) const {
    Sums4 nibble_sums[Rows][Vectors] = {};
    Sums8 byte_sums[Rows][Vectors] = {};
    Floats first_half[Rows][Vectors];
    FINBACK_UNROLL for (int column = 0; column < kBlock; column += 4) {
      Codes w[Vectors];
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) w[v] = unpack(column, first + v * kLanes);
      FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
        const Codes inputs = broadcast(x[row + r].codes + column);
        FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
          if (kMicro && column == kBlock / 2) {  // its codes are too large to sum a block at once
            first_half[r][v] = finish4(nibble_sums[r][v]);
            nibble_sums[r][v] = Sums4{};
          }
          if constexpr (kNibbles) {
            nibble_sums[r][v] = dot4(nibble_sums[r][v], w[v], inputs);
          } else {
            byte_sums[r][v] = dot8(byte_sums[r][v], w[v], inputs);
          }
        }
      }
    }
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      FINBACK_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats sums = kNibbles ? finish4(nibble_sums[r][v]) : finish8(byte_sums[r][v]);
        accumulate(kMicro ? add(sums, first_half[r][v]) : sums, row + r, first + v * kLanes);
      }
    }
  }

  FINBACK_INLINE void accumulate(Floats sums, int row, int lane) const {
    using Scale = std::conditional_t<kMicro, Exponent, Half>;
    const auto* scales =
        reinterpret_cast<const Scale*>(tile + kPanel * (kNibbles ? 16 : 32)) + lane;
    const Floats scale = splat(x[row].scale), offset = splat(x[row].offset);
    if constexpr (kMicro) {
      sums = fma(sums, mul(scale, splat(0.5f)), mul(offset, splat(0.75f)));
    } else if constexpr (kZeros) {
      const Floats eighths = mul(sub(load(scales + kPanel), splat(kTaken)), splat(0.125f));
      sums = fma(sums, scale, mul(eighths, offset));
    } else if constexpr (kLeft == 0) {
      sums = mul(sums, scale);
    } else {
      sums = fma(sums, scale, kLeft == 8 ? offset : mul(splat(kLeft / 8), offset));
    }
    float* outputs = out + row * kPanel + lane;
    store(outputs, fma(sums, load(scales), load(outputs)));
  }
};

template <Format kFormat>
void integer_product(const uint8_t* tile, const Matrix& w, const Block* x, int total_rows, int rows,
                     float* out) {
  for (int b = 0; b < w.blocks; ++b, x += total_rows) {
    for (int part = 0; part < w.parts; ++part, tile += tile_bytes(kFormat)) {
      prefetch<tile_bytes(kFormat)>(tile + kPrefetchDistance);
      IntegerProduct<kFormat>{tile, x, out}.run(rows);
    }
  }
}

// out[rows][32] = rows `row`... of x, times one panel of w.
void product(const Matrix& w, int panel, const Activation& x, int total_rows, int row, int rows,
             float* out) {
  const uint8_t* tiles = w.tiles + panel * (w.blocks * w.parts * tile_bytes(w.format));
  const auto floats = [&](auto kernel) {
    kernel(tiles, w.blocks, x.values + static_cast<size_t>(row) * x.width, rows, out);
  };
  const auto integers = [&](auto kernel) {
    kernel(tiles, w, x.blocks + row, total_rows, rows, out);
  };
  std::memset(out, 0, rows * kPanel * sizeof(float));
  switch (w.format) {
    case Format::kFp32:
      return floats(float_product<float>);
    case Format::kFp16:
      return floats(float_product<Half>);
    case Format::kBf16:
      return floats(float_product<BFloat>);
    case Format::kInt8:
      return integers(integer_product<Format::kInt8>);
    case Format::kInt4:
      return integers(integer_product<Format::kInt4>);
    case Format::kInt8Zeros:
      return integers(integer_product<Format::kInt8Zeros>);
    case Format::kInt4Zeros:
      return integers(integer_product<Format::kInt4Zeros>);
    case Format::kMxfp4:
      return integers(integer_product<Format::kMxfp4>);
  }
}

// Adds up whole panels with the products' prefetching and no other work: the bandwidth probe.
float stream(const float* x, int size) {
  Floats totals[kPanelVectors] = {};
  for (const float* end = x + size / kPanel * kPanel; x < end; x += kPanel) {
    prefetch<kPanel * sizeof(float)>(x + kPrefetchDistance / sizeof(float));
    FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      totals[v] = add(totals[v], load(x + v * kLanes));
    }
  }
  float total = 0;
  for (const Floats& part : totals) total += sum(part);
  return total;
}

}  // namespace
}  // namespace finback
