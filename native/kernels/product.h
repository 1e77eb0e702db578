// One panel of weights times some rows of activations. Decode and prefill share these loops.
#pragma once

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
  const T* upcoming;  // prefetched at the pace at which `w` is read
  int depth;
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;

  // Three quarters of the registers hold sums.
  static constexpr int kRows = lesser(8, kRegisters * 3 / 4 / kPanelVectors);

  template <int Rows = kRows>
  void run(int rows, int row = 0) const {
    for (; row + Rows <= rows; row += Rows) in_registers<Rows>(row);
    if constexpr (Rows > 1) {
      if (row < rows) run<Rows - 1>(rows, row);
    }
  }

  template <int Rows>
  FINBACK_INLINE void in_registers(int row) const {
    const float* inputs = x + row * x_stride;
    float* outputs = out + row * out_stride;
    Floats sums[Rows][kPanelVectors];
    FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
      FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = load(outputs + r * out_stride + v * kLanes);
      }
    }
    for (size_t k = 0, end = depth; k < end; ++k) {
      prefetch<kPanel * sizeof(T)>(upcoming + k * kPanel);
      FINBACK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats weights = load(w + k * kPanel + v * kLanes);
        FINBACK_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = fma(splat(inputs[r * x_stride + k]), weights, sums[r][v]);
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

// Weights are unpacked once and stay in registers while the rows stream past them, so prefill
// needs no unpacked copy and any number of rows runs at full speed.
template <Format kFormat>
FINBACK_INLINE void integer_rows(const uint8_t* tile, int blocks, const Block* x, int total_rows,
                                 int rows, float* __restrict out) {
  constexpr bool kNibbles = kFormat == Format::kInt4 || kFormat == Format::kInt4Zeros;
  constexpr bool kZeros = kFormat == Format::kInt4Zeros || kFormat == Format::kInt8Zeros;
  constexpr int kHeld = kRegisters / 16;  // vectors of weight rows; each takes eight registers
  // The zero point that is still in the unpacked codes of a symmetric block, and what has gone.
  constexpr float kLeft = kNibbles ? 8 : kCentredBytes ? 0 : 128;
  constexpr float kGone = kNibbles ? 0 : 128 - kLeft;

  for (int b = 0; b < blocks; ++b, tile += tile_bytes(kFormat), x += total_rows) {
    prefetch<tile_bytes(kFormat)>(tile + kPrefetchDistance);
    const Half* scales = reinterpret_cast<const Half*>(tile + kPanel * (kNibbles ? 16 : 32));
    FINBACK_UNROLL for (int first = 0; first < kPanel; first += kHeld * kLanes) {
      Codes codes[kHeld];
      Floats scale[kHeld], eighths[kHeld];  // the zero point, in the unit of Block::offset
      FINBACK_UNROLL for (int h = 0; h < kHeld; ++h) {
        const int lane = first + h * kLanes;
        kNibbles ? unpack4(tile + 4 * lane, codes[h]) : unpack8(tile + 4 * lane, codes[h]);
        scale[h] = load(scales + lane);
        const Floats zero = kZeros ? sub(load(scales + kPanel + lane), splat(kGone)) : splat(kLeft);
        eighths[h] = mul(zero, splat(0.125f));
      }
      for (int r = 0; r < rows; ++r) {
        FINBACK_UNROLL for (int h = 0; h < kHeld; ++h) {
          Floats part = kNibbles ? dot4(codes[h], x[r].codes) : dot8(codes[h], x[r].codes);
          if constexpr (!kZeros && kLeft == 0) {
            part = mul(part, splat(x[r].scale));
          } else if constexpr (!kZeros && kLeft == 8) {
            part = fma(part, splat(x[r].scale), splat(x[r].offset));
          } else {
            part = fma(part, splat(x[r].scale), mul(eighths[h], splat(x[r].offset)));
          }
          float* sums = out + r * kPanel + first + h * kLanes;
          store(sums, fma(part, scale[h], load(sums)));
        }
      }
    }
  }
}

template <Format kFormat>
void integer_product(const uint8_t* tiles, int blocks, const Block* x, int total_rows, int rows,
                     float* out) {
  // The same code twice: knowing of a single row, the compiler keeps its sums in registers.
  if (rows == 1) return integer_rows<kFormat>(tiles, blocks, x, total_rows, 1, out);
  integer_rows<kFormat>(tiles, blocks, x, total_rows, rows, out);
}

// out[rows][32] = rows `row`... of x, times one panel of w.
void product(const Matrix& w, int panel, const Activation& x, int total_rows, int row, int rows,
             float* out) {
  const uint8_t* tiles = w.tiles + panel * (w.blocks * tile_bytes(w.format));
  const auto floats = [&](auto kernel) {
    kernel(tiles, w.blocks, x.values + static_cast<size_t>(row) * x.width, rows, out);
  };
  const auto integers = [&](auto kernel) {
    kernel(tiles, w.blocks, x.blocks + row, total_rows, rows, out);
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
