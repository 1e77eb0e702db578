// Attention over a paged cache, one span of positions at a time.
#pragma once

#include "kernels/float_matmul.h"
#include "kernels/rows.h"

namespace finback {
namespace {

// Turns the pairs (i, i + size / 2). `angles` holds their cosines, then their sines.
void rotate(const float* x, const float* angles, int size, float scale, float* __restrict out) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = angles[i], sin = angles[half + i];
    out[i] = (x[i] * cos - x[half + i] * sin) * scale;
    out[half + i] = (x[half + i] * cos + x[i] * sin) * scale;
  }
}

template <class T>
T* keys_of(const Cache& cache, int page, int kv_head) {
  T* const first = reinterpret_cast<T*>(cache.data);
  if (cache.rotary) return first + size_t{kPanel} * page * round_up(key_size(cache), kPanel);
  return first +
         size_t{2 * kPanel} * cache.padded_size * (size_t{1} * page * cache.kv_heads + kv_head);
}

template <class T>
T* values_of(const Cache& cache, int page, int kv_head) {
  return keys_of<T>(cache, page, kv_head) + (cache.rotary ? 0 : kPanel * cache.padded_size);
}

// Calls `kernel` with a number of the cache's type.
template <class Kernel>
void by_type(const Cache& cache, const Kernel& kernel) {
  if (cache.type == CacheType::kFp8) return kernel(Fp8{});
  return cache.type == CacheType::kFp16 ? kernel(Half{}) : kernel(float{});
}

// A latent cache takes no `key`: its `value` is all of it.
void append(const Cache& cache, Slot slot, int kv_head, const float* key, const float* value) {
  by_type(cache, [&]<class T>(T) {
    T* keys = keys_of<T>(cache, slot.page, kv_head) + slot.index;
    T* values = values_of<T>(cache, slot.page, kv_head) + slot.index * kPanel;
    const int size = key_size(cache);
    for (int c = 0; c < size; c += kLanes) {
      store(values + c / kPanel * kPanel * kPanel + c % kPanel, load(value + c, size - c, 0));
      if (!key) continue;
      T narrowed[kLanes];
      store(narrowed, load(key + c, size - c, 0));
      for (int i = 0; i < kLanes; ++i) keys[(c + i) * kPanel] = narrowed[i];
    }
  });
}

void copy_slot(const Cache& cache, Slot from, Slot to) {
  by_type(cache, [&]<class T>(T) {
    const int size = key_size(cache);
    for (int h = 0; h < (cache.rotary ? 1 : cache.kv_heads); ++h) {
      const T* key = keys_of<T>(cache, from.page, h) + from.index;
      T* keys = keys_of<T>(cache, to.page, h) + to.index;
      for (int c = 0; c < size && !cache.rotary; ++c) keys[c * kPanel] = key[c * kPanel];
      const T* value = values_of<T>(cache, from.page, h) + from.index * kPanel;
      T* values = values_of<T>(cache, to.page, h) + to.index * kPanel;
      for (int c = 0; c < size; c += kPanel) {
        std::memmove(values + c * kPanel, value + c * kPanel, kPanel * sizeof(T));
      }
    }
  });
}

constexpr int kLongestSpan = kSpan + kTreeRows;     // with all of a tree that begins in it
constexpr size_t kScoreStride = kLongestSpan + 16;  // off a power of two, to spread over cache sets

// A latent is cached once, in the order that suits it as a value. As a key it therefore changes
// places with the queries: up to 32 of them make the panel, and the positions are the rows.
template <class T>
void score_latents(const Cache& cache, const int32_t* page_ids, int length, const float* queries,
                   int count, float* scores) {
  constexpr int kDepth = 3 * kPanel;
  alignas(64) float panel[kDepth * kPanel], latents[kPanel * kDepth], sums[kLongestSpan * kPanel];
  const int size = key_size(cache);
  std::memset(sums, 0, length * kPanel * sizeof(float));
  for (int first = 0; first < size; first += kDepth) {
    const int depth = lesser(kDepth, size - first);
    for (int q = 0; q < kPanel; ++q) {
      const float* query = queries + (q < count ? q : 0) * size + first;
      for (int c = 0; c < depth; ++c) panel[c * kPanel + q] = query[c];
    }
    for (int start = 0; start < length; start += kPanel) {
      const int rows = lesser(kPanel, length - start);
      const T* page = keys_of<T>(cache, page_ids[start / kPanel], 0) + first * kPanel;
      for (int c = 0; c < depth; c += kLanes) {
        const T* from = page + c / kPanel * kPanel * kPanel + c % kPanel;
        for (int r = 0; r < rows; ++r) store(latents + r * kDepth + c, load(from + r * kPanel));
      }
      FloatMatmul<float>{panel, panel, depth, latents, kDepth, sums + start * kPanel, kPanel}.run(
          rows);
    }
  }
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < length; ++i) scores[q * kScoreStride + i] = sums[i * kPanel + q];
  }
}

// Turns the scores of a span's slots into weights, which are zero outside [first, visible).
Softmax weigh(float* scores, int first, int visible, int length) {
  first = first > 0 ? lesser(first, visible) : 0;
  float* const seen = scores + first;
  const float peak = largest(seen, visible - first);
  const Softmax softmax{peak, exponentiate(seen, visible - first, peak, 1, seen)};
  for (int i = 0; i < first; ++i) scores[i] = 0;
  for (int i = visible; i < length; ++i) scores[i] = 0;
  return softmax;
}

// The same for a row of a tree. Its path's scores are weighed at their positions and then put back,
// so every sum has the terms and the order that it would have in a chain. `first` and `root`
// count from the span's start, and the span has `size` positions.
Softmax weigh_path(float* scores, uint64_t path, int first, int root, int size, int length) {
  const int trunk = root > 0 ? root : 0;
  int slots[kTreeRows], count = 0;
  for (int slot = root, position = root; path; ++slot, path >>= 1) {
    if (!(path & 1)) continue;
    if (position >= 0 && position < size) scores[position] = scores[slots[count++] = slot];
    ++position;
  }
  const Softmax softmax = weigh(scores, first, trunk + count, length);
  while (count--) {
    const float weight = scores[trunk + count];
    scores[trunk + count] = 0;
    scores[slots[count]] = weight;
  }
  return softmax;
}

// All heads and rows of the tile share one read of the span.
template <class T>
void attend_as(const Cache& cache, const QueryTile& tile, int kv_head, int span,
               const float* queries, float* partial) {
  alignas(64) float scores[kTileQueries * kScoreStride];
  const int count = tile.rows * tile.heads, end = tile.slot + tile.rows;
  // The pages before the window may belong to another sequence by now.
  const int earliest = window_start(cache, tile) / kPanel * kPanel;
  const int start = earliest > start_of(span) ? earliest : start_of(span);
  const int stop = start_of(span + 1);
  const bool branches = tile.paths && stop > tile.root;
  const int length = (branches ? end : lesser(stop, end)) - start;
  const int pages = ceil_div(length, kPanel);
  const int32_t* page_ids = tile.pages + start / kPanel;
  const size_t stride = cache.padded_size + kSoftmaxFloats, size = key_size(cache);

  // What is read next, in order: each page's keys, each page's values, the next span's keys.
  const bool last_span = start + length == end;
  const auto part = [&](int i) -> const T* {
    if (i < pages) return keys_of<T>(cache, page_ids[i], kv_head);
    if (i < 2 * pages) return values_of<T>(cache, page_ids[i - pages], kv_head);
    return keys_of<T>(cache, page_ids[last_span ? 0 : pages], kv_head);
  };

  if (cache.rotary) {
    for (int q = 0; q < count; q += kPanel) {
      score_latents<T>(cache, page_ids, length, queries + q * size, lesser(kPanel, count - q),
                       scores + q * kScoreStride);
    }
  } else {
    for (int q = 0; q < count; ++q) {
      std::memset(scores + q * kScoreStride, 0, pages * kPanel * sizeof(float));
    }
    for (int p = 0; p < pages; ++p) {
      FloatMatmul<T>{part(p), part(p + 1),         cache.head_size, queries,
                     size,    scores + p * kPanel, kScoreStride}
          .run(count);
    }
  }

  for (int q = 0; q < count; ++q) {
    float* row = scores + q * kScoreStride;
    const int r = q / tile.heads, reach = tile.slot + r + 1 - start;
    const int position = tile.paths ? tile.root + std::popcount(tile.paths[r]) - 1 : tile.slot + r;
    const int first = window_start(cache, position) - start;
    const Softmax softmax =
        branches ? weigh_path(row, tile.paths[r], first, tile.root - start, stop - start, length)
                 : weigh(row, first, reach > 0 ? lesser(reach, length) : 0, length);
    std::memset(partial + q * stride, 0, cache.padded_size * sizeof(float));
    std::memcpy(partial + q * stride + cache.padded_size, &softmax, sizeof softmax);
  }

  for (int p = 0; p < pages; ++p) {
    const int depth = lesser(kPanel, length - p * kPanel);
    const T *values = part(pages + p), *upcoming = part(pages + p + 1);
    for (int c = 0; c < cache.padded_size; c += kPanel) {
      FloatMatmul<T>{values + c * kPanel, upcoming + c * kPanel, depth, scores + p * kPanel,
                     kScoreStride,        partial + c,           stride}
          .run(count);
    }
  }
}

void attend(const Cache& cache, const QueryTile& tile, int kv_head, int span, const float* queries,
            float* partial) {
  by_type(cache, [&]<class T>(T) { attend_as<T>(cache, tile, kv_head, span, queries, partial); });
}

// Folds one query's later span into the spans before it. Spans must come in order.
void merge(const float* partial, int size, float* total) {
  const auto a = read<Softmax>(total + size), b = read<Softmax>(partial + size);
  const float peak = a.peak > b.peak ? a.peak : b.peak;
  const float keep = expf(a.peak - peak), take = expf(b.peak - peak);
  for (int c = 0; c < size; c += kLanes) {
    store(total + c, fma(load(partial + c), splat(take), mul(load(total + c), splat(keep))));
  }
  const Softmax merged{peak, a.mass * keep + b.mass * take};
  std::memcpy(total + size, &merged, sizeof merged);
}

}  // namespace
}  // namespace finback
