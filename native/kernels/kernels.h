// The kernels: single-threaded pieces of work, compiled once for each instruction set.
//
// A row's float operations run in one order whatever rows stand beside it. That is what makes a
// reply independent of the batch, the chunking, the cache and the thread count.
#pragma once

#include "formats.h"

namespace finback {

constexpr int kTileRows = 64;     // the most rows that `product` takes
constexpr int kTileQueries = 64;  // the most query heads, over all its rows, that `attend` takes

// Attention over part of a sequence leaves, for each query, `padded_size` weighted sums of values
// and then these.
struct Softmax {
  float peak, mass;
};
constexpr int kSoftmaxFloats = 16;  // the room for them, which keeps the next query aligned

// Consecutive rows of one sequence.
struct QueryTile {
  const int32_t* pages;
  int row, rows, position;
};

// How one block of weights may be rounded.
struct Grid {
  int bits, block;
  bool symmetric;
};

struct Kernels {
  const char* name;

  // rows.h
  void (*read_row)(const Table& table, int row, float* out);
  void (*rms_norm)(const float* x, const float* weight, int size, float epsilon, float* out);
  void (*quantize)(const float* x, Block* out);
  void (*swiglu)(const float* gate, float* up, int size);
  float (*dot)(const float* a, const float* b, int size);
  float (*largest)(const float* x, int size);
  bool (*finite)(const float* x, int size);
  float (*exponentiate)(const float* x, int size, float shift, float scale, float* out);

  // product.h
  void (*product)(const Matrix& w, int panel, const Activation& x, int total_rows, int row,
                  int rows, float* out);
  float (*stream)(const float* x, int size);

  // attention.h
  void (*rotate)(const float* x, const float* angles, int size, float scale, float* out);
  void (*append)(const Cache& cache, int page, int slot, int kv_head, const float* key,
                 const float* value);
  void (*attend)(const Cache& cache, const QueryTile& tile, int kv_head, int span,
                 const float* queries, float* partial);
  void (*merge)(const Cache& cache, const QueryTile& tile, int span, const float* partial,
                float* total);

  // scales.h
  void (*search_scale)(const float* w, const float* importance, Grid grid, uint8_t* codes,
                       float* scale, uint8_t* zero);
};

}  // namespace finback
