// How weights, activations and the KV cache lie in memory. Every instruction set reads the same
// bytes, so one packed copy serves them all. finback/candidates/native/packing.py writes the
// weights.
#pragma once

#include <cstddef>
#include <cstdint>

namespace finback {

constexpr int kBlock = 32;  // columns that share a scale
constexpr int kPanel = 32;  // matrix rows stored side by side, and positions in a page of the cache

static_assert(kPanel == kBlock, "a panel's outputs are quantised as one block");

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Exponent : uint8_t {};  // a power of two, biased by 127
enum class Fp8 : uint8_t {};       // FP8 e4m3. Its bits are read as fp16's, and so...
constexpr float kFp8Gain = 256;    // ...come out smaller by this

// The `Zeros` forms carry a zero point per block; the others centre on their middle code.
enum class Format {
  kFp32,
  kFp16,
  kBf16,
  kInt8,
  kInt4,
  kInt8Zeros,
  kInt4Zeros,
  kInt3,
  kInt5,
  kInt6,
  kMxfp4
};

static constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
static constexpr int lesser(int a, int b) { return a < b ? a : b; }

// What the kernels know of each format. They match the classes in finback/quant.
template <Format F, class T>
struct FloatTraits {
  using Number = T;
  static constexpr Format kFormat = F;
  static constexpr bool kQuantized = false;
  static constexpr size_t kBlockBytes = kBlock * sizeof(T);
};

template <Format F, int Bits, class S, bool Zeros>
struct BlockTraits {
  using Scale = S;
  static constexpr Format kFormat = F;
  static constexpr bool kQuantized = true, kZeros = Zeros;
  static constexpr int kBits = Bits, kCodeBytes = kBlock * Bits / 8;
  static constexpr size_t kBlockBytes = kCodeBytes + sizeof(S) * (Zeros ? 2 : 1);
};

// Calls `visit` with the traits of a format.
template <class Visit>
static constexpr auto with_traits(Format format, const Visit& visit) {
  using enum Format;
  switch (format) {
    case kFp32:
      return visit(FloatTraits<kFp32, float>{});
    case kFp16:
      return visit(FloatTraits<kFp16, Half>{});
    case kBf16:
      return visit(FloatTraits<kBf16, BFloat>{});
    case kInt8:
      return visit(BlockTraits<kInt8, 8, Half, false>{});
    case kInt4:
      return visit(BlockTraits<kInt4, 4, Half, false>{});
    case kInt8Zeros:
      return visit(BlockTraits<kInt8Zeros, 8, Half, true>{});
    case kInt4Zeros:
      return visit(BlockTraits<kInt4Zeros, 4, Half, true>{});
    case kInt3:
      return visit(BlockTraits<kInt3, 3, Half, false>{});
    case kInt5:
      return visit(BlockTraits<kInt5, 5, Half, false>{});
    case kInt6:
      return visit(BlockTraits<kInt6, 6, Half, false>{});
    default:
      return visit(BlockTraits<kMxfp4, 4, Exponent, false>{});
  }
}

static constexpr bool is_quantized(Format format) {
  return with_traits(format, []<class Traits>(Traits) { return Traits::kQuantized; });
}

// A tile is one block of one panel. Its floats lie column by column. Its codes lie in 32-bit
// lanes of one row each, so a matmul broadcasts the activations and never sums across a vector:
//   int8  8 x [32 rows][4 columns]
//   int4  4 x [32 rows][4 columns in the low nibbles, the next 4 in the high ones]
// Other widths are two such planes, the low bits first: 2 + 1, 4 + 1 or 4 + 2. In a plane of b
// bits, a byte holds 8 / b columns that lie 4 apart.
// Then come 32 fp16 scales, and for the `Zeros` forms 32 fp16 zero points. MXFP4 lies as int4
// does, with e2m1 codes, and 32 exponents for scales.
static constexpr size_t tile_bytes(Format format) {
  return kPanel * with_traits(format, []<class Traits>(Traits) { return Traits::kBlockBytes; });
}

// Weights for matmuls, as [panel][block] tiles padded with zeros.
struct Matrix {
  const uint8_t* tiles;
  Format format;
  int panels, blocks;
  int parts = 1;  // tiles for each block, which add up: how a block can have two scales
};

static constexpr size_t panel_bytes(const Matrix& w) {
  return w.blocks * w.parts * tile_bytes(w.format);
}

// Weights that are read by row. An int8 row is its codes, then an fp16 scale for each block.
struct Table {
  const uint8_t* data;
  Format format;
  int rows, blocks;
};

// 32 activations at 8 bits.
struct Block {
  int8_t codes[kBlock];
  float scale;
  float offset;  // -8 * scale * sum(codes): what centring unsigned nibbles adds to a matmul
};

// A value of the graph, in the forms that its readers need; a form that none needs is null.
struct Activation {
  float* values;  // [row][width]
  Block* blocks;  // [block][row], over the rows of the current pass
  int width;      // a multiple of kBlock
  int room = 0;   // in rows, where a caller gave the memory
  // For rotated weights: a block is multiplied by these and by a Hadamard matrix before rounding.
  const float* factors = nullptr;
};

static inline float* row_of(const Activation& x, int row) {
  return x.values + static_cast<size_t>(row) * x.width;
}

enum class CacheType { kFp8, kFp16, kFp32 };

// One layer's cache: [page][kv head][keys, values], each of kPanel * padded_size numbers.
// Keys lie as [channel][position] and values as [channel / 32][position][32]. Both are thus
// float panels, and attention runs on the same inner loop as a float matmul.
//
// A latent cache is [page][values], once for all heads. Its channels go on past padded_size with
// the rotary ones, and all of them together are the key.
struct Cache {
  uint8_t* data;
  CacheType type;
  int heads, kv_heads, head_size, padded_size;
  int rotary = 0;  // of a latent cache, whose `kv_heads` only divide the heads into groups
};

static constexpr int key_size(const Cache& cache) {
  return cache.rotary ? cache.padded_size + cache.rotary : cache.head_size;
}

}  // namespace finback
