// Attention over a paged cache, one span of positions at a time.
#pragma once

#include "kernels/kv_cache.h"
#include "kernels/softmax.h"

namespace finback {
namespace {

// RoPE: rotates the pairs (i, i + size / 2). `angles` holds their cosines, then their sines.
void rope(const float* x, const float* angles, int size, float scale, float* __restrict out) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = angles[i], sin = angles[half + i];
    out[i] = (x[i] * cos - x[half + i] * sin) * scale;
    out[half + i] = (x[half + i] * cos + x[i] * sin) * scale;
  }
}

// Computes MLA's scores. A latent is cached once, laid out as a value. So as a key it swaps roles
// with the queries: up to 32 queries form the panel, and the positions are the rows.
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
      const float* piece = panel;
      PanelMatmul<float>{&piece, 0, depth, depth, latents, kDepth, sums + start * kPanel, kPanel}
          .run(rows);
    }
  }
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < length; ++i) scores[q * kScoreStride + i] = sums[i * kPanel + q];
  }
}

// Quantises a query to int16 in place, for an integer cache. Its last float receives the scale.
void round_query(const Cache& cache, float* query) {
  int16_t* codes = reinterpret_cast<int16_t*>(query);
  query[query_size(cache) - 1] =
      round_to_integers(query, cache.head_size, 32767, kIntegerLength, codes);
}

// The tiles of the cache that a span reads, in order. A few pages are interleaved, tile by tile.
template <class T>
class TileOrder {
 public:
  explicit TileOrder(const Cache& cache) : page_tiles_(cache.padded_size / kPanel) {}

  // Adds the keys or values of some pages, and returns their first tile's place in the order.
  template <class Part>
  const T* const* add(int pages, int together, const Part& part_of) {
    const T* const* first = tiles_ + count_;
    for (int group = 0; group < pages; group += together) {
      const int size = lesser(together, pages - group);
      for (int p = 0; p < size; ++p) {
        const T* part = part_of(group + p);
        for (int t = 0; t < page_tiles_; ++t)
          tiles_[count_ + t * size + p] = part + t * kTileElements<T>;
      }
      count_ += size * page_tiles_;
    }
    return first;
  }

  // Repeats the last tile, so that a prefetch this far past the end has a valid address.
  void pad(int ahead) {
    for (int i = 0; i < ahead; ++i) tiles_[count_ + i] = tiles_[count_ - 1];
  }

 private:
  static constexpr int kMaxAhead = kMaxStreams * kMaxPrefetchDistance / (kPanel * kPanel);

  const int page_tiles_;
  int count_ = 0;
  const T* tiles_[3 * (kLongestSpan / kPanel) * (kMaxHeadSize / kPanel) + kMaxAhead];
};

// Attention over one span of one KV head. All heads and rows of the tile share one read of it.
template <class T>
class SpanAttention {
 public:
  SpanAttention(const Cache& cache, const QueryTile& tile, int kv_head, const SpanRead& read)
      : cache_(cache),
        tile_(tile),
        count_(tile.rows * tile.heads),
        start_(first_slot(read.span)),
        stop_(start_of(read.span + 1)),
        branches_(tile.paths && stop_ > tile.root),
        length_((branches_ ? end() : lesser(stop_, end())) - start_),
        pages_(ceil_div(length_, kPanel)),
        page_ids_(tile.pages + start_ / kPanel),
        // Many queries are bound by compute, and do best by keeping their sums in registers.
        key_pages_(count_ > Matmul::kRows ? 1 : read.pattern.streams),
        value_pages_(count_ > Matmul::kRows ? pages_ : read.pattern.streams),
        ahead_(key_pages_ * ceil_div(read.pattern.prefetch_distance, kTileElements<T> * sizeof(T))),
        order_(cache) {
    const auto add_keys = [&](const int32_t* ids, int pages) {
      return order_.add(cache.rotary ? 0 : pages, key_pages_,
                        [&](int p) { return keys_of<T>(cache, ids[p], kv_head); });
    };
    keys_ = add_keys(page_ids_, pages_);
    values_ = order_.add(pages_, value_pages_,
                         [&](int p) { return values_of<T>(cache, page_ids_[p], kv_head); });
    if (read.next >= 0) {
      const int first = first_slot(read.next),
                slots = lesser(start_of(read.next + 1), end()) - first;
      add_keys(tile.pages + first / kPanel, lesser(kMaxStreams, ceil_div(slots, kPanel)));
    }
    order_.pad(ahead_);
    for (int p = 0; kIsPair<T> && p < pages_; ++p) {
      page_scales_[p] = scales_of(cache, page_ids_[p], kv_head);
      prefetch<2 * kPanel * sizeof(float)>(page_scales_[p]);
    }
  }

  void run(const float* queries, float* partial) {
    const size_t stride = cache_.padded_size + kSoftmaxFloats, size = query_size(cache_);
    if constexpr (!kIsPair<T>) {
      for (int q = 0; cache_.rotary && q < count_; q += kPanel) {
        score_latents<T>(cache_, page_ids_, length_, queries + q * size, lesser(kPanel, count_ - q),
                         scores_of(q));
      }
    }
    if (!cache_.rotary) score(reinterpret_cast<const Input*>(queries), size);

    if constexpr (kIsPair<T>) {
      IntegerSoftmax softmax(page_scales_, length_);
      float scales[kTileQueries];
      for (int q = 0; q < count_; ++q) {
        if (q % tile_.heads == 0) softmax.see(visible_to(q / tile_.heads));
        const float query_scale = queries[(q + 1) * size - 1],
                    top = kLargestWeight<decltype(T::first)>;
        write(partial + q * stride + cache_.padded_size,
              softmax.weigh(scores_of(q), query_scale, top, scales[q]));
      }
      add_values(partial, stride);
      for (int q = 0; q < count_; ++q) scale_sums(partial + q * stride, scales[q]);
    } else {
      for (int q = 0; q < count_; ++q) {
        write(partial + q * stride + cache_.padded_size,
              weigh(scores_of(q), visible_to(q / tile_.heads), length_));
      }
      add_values(partial, stride);
    }
  }

 private:
  using Matmul = PanelMatmul<T>;
  using Input = typename Matmul::Input;
  using Sum = typename Matmul::Sum;

  int end() const { return tile_.slot + tile_.rows; }
  float* scores_of(int query) { return scores_ + query * kScoreStride; }

  // The pages before the window may belong to another sequence by now.
  int first_slot(int span) const {
    return greater(window_start(cache_, tile_) / kPanel * kPanel, start_of(span));
  }

  void score(const Input* queries, size_t stride) {
    const int depth = ceil_div(cache_.head_size, kNumbers<T>);
    const int turn = key_pages_ == 1 ? depth : kTileDepth<T>;
    const T* const* tiles = keys_;
    for (int group = 0; group < pages_; group += key_pages_) {
      for (int k = 0; k < depth; k += turn) {
        for (int p = group; p < lesser(pages_, group + key_pages_); ++p) {
          Sum* sums = reinterpret_cast<Sum*>(scores_) + p * kPanel;
          Matmul{tiles, ahead_,       kTileDepth<T>, lesser(turn, depth - k), queries + k, stride,
                 sums,  kScoreStride, k == 0}
              .run(count_);
          tiles += ceil_div(turn, kTileDepth<T>);
        }
      }
    }
  }

  Visible visible_to(int row) const {
    const uint64_t path = tile_.paths ? tile_.paths[row] : 0;
    const int position = path ? tile_.root + std::popcount(path) - 1 : tile_.slot + row;
    const int first = window_start(cache_, position) - start_;
    if (branches_) return {first, stop_ - start_, path, tile_.root - start_};
    return {first, lesser(greater(tile_.slot + row + 1 - start_, 0), length_), 0, 0};
  }

  void add_values(float* partial, size_t stride) {
    const T* const* tiles = values_;
    for (int group = 0; group < pages_; group += value_pages_) {
      const int slots = lesser(value_pages_ * kPanel, length_ - group * kPanel);
      const Input* weights = reinterpret_cast<const Input*>(scores_) + group * kTileDepth<T>;
      for (int c = 0; c < cache_.padded_size; c += kPanel, tiles += ceil_div(slots, kPanel)) {
        Matmul{tiles,
               ahead_,
               kTileDepth<T>,
               ceil_div(slots, kNumbers<T>),
               weights,
               kScoreStride,
               reinterpret_cast<Sum*>(partial) + c,
               stride,
               group == 0}
            .run(count_);
      }
    }
  }

  // Converts int32 sums to floats in place, and scales them.
  void scale_sums(float* sums, float scale) const {
    for (int c = 0, end = cache_.padded_size; c < end; c += kLanes) {
      store(sums + c,
            mul(to_floats(load(reinterpret_cast<const int32_t*>(sums + c))), splat(scale)));
    }
  }

  const Cache& cache_;
  const QueryTile& tile_;
  const int count_, start_, stop_;  // the number of queries, and the span's slots
  const bool branches_;
  const int length_, pages_;
  const int32_t* const page_ids_;
  const int key_pages_, value_pages_;  // how many pages are interleaved
  const int ahead_;                    // in tiles
  TileOrder<T> order_;
  const T *const *keys_, *const *values_;
  const float* page_scales_[kLongestSpan / kPanel];
  alignas(64) float scores_[kTileQueries * kScoreStride];
};

void attend(const Cache& cache, const QueryTile& tile, int kv_head, const SpanRead& read,
            const float* queries, float* partial) {
  by_type(cache,
          [&]<class T>(T) { SpanAttention<T>(cache, tile, kv_head, read).run(queries, partial); });
}

// Online softmax: folds one query's later span into its earlier ones. Spans must come in order.
void merge(const float* partial, int size, float* total) {
  const auto a = read<Softmax>(total + size), b = read<Softmax>(partial + size);
  const float peak = a.max > b.max ? a.max : b.max;
  const float keep = a.max == peak ? 1 : expf(a.max - peak);
  const float take = b.max == peak ? 1 : expf(b.max - peak);
  for (int c = 0; c < size; c += kLanes) {
    store(total + c, fma(load(partial + c), splat(take), mul(load(total + c), splat(keep))));
  }
  const Softmax merged{peak, a.sum * keep + b.sum * take};
  std::memcpy(total + size, &merged, sizeof merged);
}

}  // namespace
}  // namespace finback
