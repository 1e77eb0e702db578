#include "attention.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace finback {
namespace {

constexpr size_t kSplitSpans = 8192;
constexpr int kMaxHeadSize = 512;

float gain(const Cache& cache) { return cache.bytes == 1 ? kMiniGain : 1; }

int group_of(const Cache& shape) {
  if (shape.kv_heads < 1 || shape.heads < 1 || shape.heads % shape.kv_heads ||
      shape.heads / shape.kv_heads > kTileQueries || shape.head_size > kMaxHeadSize ||
      shape.rotary > kMaxHeadSize) {
    throw std::invalid_argument("attention takes up to 64 heads per KV head, of up to 512 values");
  }
  return shape.heads / shape.kv_heads;
}

}  // namespace

Attention::Attention(Pool& pool, const Kernels& kernels, const Cache& shape, int max_rows)
    : pool_(pool),
      kernels_(kernels),
      shape_(shape),
      max_rows_(max_rows),
      group_(group_of(shape)),
      tile_rows_(std::max(1, 48 / group_)),  // 48 queries fill every kernel's register tile
      slots_(max_rows),
      spans_done_(max_rows * shape.kv_heads),
      split_room_(kSplitSpans * partial_floats(1)),
      queries_(static_cast<size_t>(max_rows) * shape.heads * key_size(shape)),
      split_(split_room_),
      private_(pool.threads() * 2 * partial_floats(tile_rows_)) {
  units_.reserve(spans_done_.size());
  tasks_.reserve(spans_done_.size() + kSplitSpans);
}

bool Attention::fits(const Cache& cache) const {
  return cache.heads == shape_.heads && cache.kv_heads == shape_.kv_heads &&
         cache.head_size == shape_.head_size && cache.rotary == shape_.rotary;
}

size_t Attention::partial_floats(int rows) const {
  return static_cast<size_t>(rows) * group_ * (shape_.padded_size + kSoftmaxFloats);
}

float* Attention::queries(int kv_head, int row) const {
  return queries_.get() +
         static_cast<size_t>(kv_head * max_rows_ + row) * group_ * key_size(shape_);
}

void Attention::prepare(const Batch& batch) {
  units_.clear();
  tasks_.clear();
  split_floats_ = 0;
  rows_ = batch.rows();
  for (int s = 0; s < batch.sequences(); ++s) {
    const int begin = batch.row_starts[s], end = batch.row_starts[s + 1];
    const int32_t* pages = batch.pages.data() + batch.page_starts[s];
    for (int row = begin; row < end; ++row) {
      slots_[row] = {pages[batch.positions[row] / kPanel], batch.positions[row] % kPanel};
    }
    const bool split = ceil_div(end - begin, tile_rows_) * shape_.kv_heads < 4 * pool_.threads();
    for (int row = begin; row < end; row += tile_rows_) {
      add_tile({pages, row, std::min(tile_rows_, end - row), batch.positions[row]}, split);
    }
  }
}

void Attention::add_tile(const QueryTile& tile, bool split) {
  const int spans = ceil_div(tile.position + tile.rows, kSpan);
  const size_t floats = spans * partial_floats(tile.rows);
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    const int unit = static_cast<int>(units_.size());
    units_.push_back({tile, kv_head, spans, split_floats_});
    if (split && spans > 1 && split_floats_ + floats <= split_room_) {
      split_floats_ += floats;
      for (int span = 0; span < spans; ++span) tasks_.push_back({unit, span});
    } else {
      tasks_.push_back({unit, kWhole});
    }
  }
}

void Attention::run(const Cache& cache, const Activation& q, const Activation& k,
                    const Activation& v, const Activation& angles, float scale,
                    const Activation& out) {
  const int size = cache.head_size;
  scale *= gain(cache);
  pool_.run(rows_, [&](int row, int) {
    const auto head = [&](const Activation& x, int index) { return row_of(x, row) + index * size; };
    for (int h = 0; h < cache.heads; ++h) {
      float* query = queries(h / group_, row) + h % group_ * size;
      kernels_.rotate(head(q, h), head(angles, 0), size, scale, query);
    }
    for (int h = 0; h < cache.kv_heads; ++h) {
      float key[kMaxHeadSize];
      kernels_.rotate(head(k, h), head(angles, 0), size, 1, key);
      kernels_.append(cache, slots_[row].page, slots_[row].index, h, key, head(v, h));
    }
  });
  attend_all(cache, out);
}

void Attention::run(const Cache& cache, const Latents& in, const Activation& angles, float scale,
                    const Activation& out) {
  const int rank = cache.head_size, rotary = cache.rotary;
  scale *= gain(cache);
  pool_.run(rows_ * cache.kv_heads, [&](int task, int) {
    const int row = task / cache.kv_heads, kv_head = task % cache.kv_heads;
    const auto line = [&](const Activation& x) { return row_of(x, row); };
    const auto rotate = [&](const float* x, float factor, float* turned) {
      float halves[kMaxHeadSize];
      for (int i = 0; i < rotary; ++i)
        halves[in.interleaved ? i / 2 + i % 2 * rotary / 2 : i] = x[i];
      kernels_.rotate(halves, line(angles), rotary, factor, turned);
    };
    float* query = queries(kv_head, row);
    for (int h = kv_head * group_; h < (kv_head + 1) * group_; ++h, query += key_size(cache)) {
      const float* absorbed = line(in.absorbed) + h * rank;
      for (int c = 0; c < cache.padded_size; ++c) query[c] = c < rank ? absorbed[c] * scale : 0;
      rotate(line(in.q) + (h + 1) * in.query_size - rotary, scale, query + cache.padded_size);
    }
    if (kv_head > 0) return;
    float latent[2 * kMaxHeadSize] = {};
    kernels_.rms_norm(line(in.latent), in.norm, rank, in.epsilon, latent);
    rotate(line(in.latent) + rank, 1, latent + cache.padded_size);
    kernels_.append(cache, slots_[row].page, slots_[row].index, 0, nullptr, latent);
  });
  attend_all(cache, out);
}

void Attention::attend_all(const Cache& cache, const Activation& out) {
  pool_.run(static_cast<int>(tasks_.size()),
            [&](int task, int thread) { attend(cache, tasks_[task], thread, out); });
}

void Attention::attend(const Cache& cache, Task task, int thread, const Activation& out) {
  const auto& [tile, kv_head, spans, offset] = units_[task.unit];
  const float* q = queries(kv_head, tile.row);
  const size_t floats = partial_floats(tile.rows);
  const bool whole = task.span == kWhole;
  float* total =
      whole ? private_.get() + thread * 2 * partial_floats(tile_rows_) : split_.get() + offset;

  if (whole) {
    for (int span = 0; span < spans; ++span) {
      kernels_.attend(cache, tile, kv_head, span, q, span ? total + floats : total);
      if (span) kernels_.merge(cache, tile, span, total + floats, total);
    }
  } else {
    kernels_.attend(cache, tile, kv_head, task.span, q, total + task.span * floats);
    if (++spans_done_[task.unit] < spans) return;
    spans_done_[task.unit] = 0;
    for (int span = 1; span < spans; ++span) {
      kernels_.merge(cache, tile, span, total + span * floats, total);
    }
  }

  for (int i = 0; i < tile.rows * group_; ++i, total += cache.padded_size + kSoftmaxFloats) {
    Softmax softmax;
    std::memcpy(&softmax, total + cache.padded_size, sizeof softmax);
    float* head =
        row_of(out, tile.row + i / group_) + (kv_head * group_ + i % group_) * cache.head_size;
    const float inverse = gain(cache) / softmax.mass;
    for (int c = 0; c < cache.head_size; ++c) head[c] = total[c] * inverse;
  }
}

}  // namespace finback
