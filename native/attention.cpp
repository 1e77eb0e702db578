#include "attention.h"

#include <cstring>

namespace finback {
namespace {

constexpr size_t kSplitSpans = 8192;
constexpr int kMaxHeadSize = 512;

float gain(const Cache& cache) { return cache.type == CacheType::kFp8 ? kFp8Gain : 1; }

int group_of(const Cache& shape) {
  require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0 &&
              shape.heads / shape.kv_heads <= kTileQueries && shape.head_size > 0 &&
              shape.head_size <= kMaxHeadSize && shape.rotary >= 0 && shape.rotary <= kMaxHeadSize,
          "attention takes up to 64 heads per KV head, of up to 512 values");
  require((shape.rotary ? shape.rotary : shape.head_size) % 2 == 0, "rope turns values in pairs");
  return shape.heads / shape.kv_heads;
}

}  // namespace

Attention::Attention(Pool& pool, const Kernels& kernels, const Cache& shape, int max_rows)
    : pool_(pool),
      kernels_(kernels),
      shape_(shape),
      group_(group_of(shape)),
      tile_rows_(std::max(1, 48 / group_)),  // 48 queries fill every kernel's register tile
      stride_(shape.padded_size + kSoftmaxFloats),
      slots_(max_rows),
      split_room_(kSplitSpans * partial_floats(1)),
      private_floats_(2 * partial_floats(tile_rows_) +
                      round_up(tile_rows_ * group_ * key_size(shape), kPanel)),
      split_(split_room_),
      private_(pool.threads() * private_floats_) {
  shared_rows_.reserve(max_rows);
  units_.reserve(static_cast<size_t>(max_rows) * shape.kv_heads);
  tasks_.reserve(units_.capacity() + kSplitSpans);
  merges_.reserve(kSplitSpans * group_);
}

bool Attention::fits(const Cache& cache) const {
  return cache.heads == shape_.heads && cache.kv_heads == shape_.kv_heads &&
         cache.head_size == shape_.head_size && cache.rotary == shape_.rotary;
}

size_t Attention::partial_floats(int rows) const {
  return static_cast<size_t>(rows) * group_ * stride_;
}

void Attention::prepare(const Batch& batch) {
  shared_rows_.clear();
  units_.clear();
  tasks_.clear();
  merges_.clear();
  split_floats_ = 0;
  rows_ = batch.rows();
  for (int s = 0; s < batch.sequences(); ++s) {
    const int begin = batch.row_starts[s], end = batch.row_starts[s + 1];
    const int tiles = ceil_div(end - begin, tile_rows_);
    const int32_t* pages = batch.pages.data() + batch.page_starts[s];
    for (int row = begin; row < end; ++row) {
      slots_[row] = {pages[batch.positions[row] / kPanel], batch.positions[row] % kPanel};
      if (tiles > 1) shared_rows_.push_back(row);
    }
    const bool split = tiles * shape_.kv_heads < 4 * pool_.threads();
    for (int row = begin; row < end; row += tile_rows_) {
      const QueryTile tile{pages, row, std::min(tile_rows_, end - row), batch.positions[row]};
      add_tile(tile, split, tiles == 1);
    }
  }
}

void Attention::add_tile(const QueryTile& tile, bool split, bool alone) {
  const int spans = spans_in(tile.position + tile.rows);
  const size_t floats = spans * partial_floats(tile.rows);
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    const int unit = static_cast<int>(units_.size());
    units_.push_back({tile, kv_head, spans, alone, split_floats_});
    if (split && spans > 1 && split_floats_ + floats <= split_room_) {
      split_floats_ += floats;
      // The long spans first, so that short ones even out the end.
      for (int span = spans - 1; span >= 0; --span) tasks_.push_back({unit, span});
      for (int query = 0; query < tile.rows * group_; ++query) merges_.push_back({unit, query});
    } else {
      tasks_.push_back({unit, kWhole});
    }
  }
}

void Attention::run(const Cache& cache, const Heads& in, const Activation& angles, float scale,
                    const Activation& out) {
  const int size = cache.head_size;
  const auto head = [&](const Activation& x, int row, int h) { return row_of(x, row) + h * size; };
  const auto append = [&](int row, int h) {
    float key[kMaxHeadSize];
    kernels_.rotate(head(in.k, row, h), row_of(angles, row), size, 1, key);
    kernels_.append(cache, slots_[row].page, slots_[row].index, h, key, head(in.v, row, h));
  };
  pool_.run(static_cast<int>(shared_rows_.size()), [&](int index, int) {
    for (int h = 0; h < cache.kv_heads; ++h) append(shared_rows_[index], h);
  });
  attend_all(cache, out, [&](const Unit& unit, int span, float* query) {
    for (int i = 0, row = unit.tile.row; i < unit.tile.rows; ++i, ++row) {
      const bool in_span = span == kWhole || span == spans_in(unit.tile.position + i + 1) - 1;
      if (unit.alone && in_span) append(row, unit.kv_head);
      for (int h = unit.kv_head * group_; h < (unit.kv_head + 1) * group_; ++h, query += size) {
        kernels_.rotate(head(in.q, row, h), row_of(angles, row), size, scale * gain(cache), query);
      }
    }
  });
}

void Attention::run(const Cache& cache, const Latents& in, const Activation& angles, float scale,
                    const Activation& out) {
  const int rank = cache.head_size, rotary = cache.rotary;
  scale *= gain(cache);
  const auto rotate = [&](const float* x, int row, float factor, float* turned) {
    float halves[kMaxHeadSize];
    for (int i = 0; i < rotary; ++i) halves[in.interleaved ? i / 2 + i % 2 * rotary / 2 : i] = x[i];
    kernels_.rotate(halves, row_of(angles, row), rotary, factor, turned);
  };
  pool_.run(rows_, [&](int row, int) {
    float latent[2 * kMaxHeadSize] = {};
    kernels_.rms_norm(row_of(in.latent, row), in.norm, rank, in.epsilon, latent);
    rotate(row_of(in.latent, row) + rank, row, 1, latent + cache.padded_size);
    kernels_.append(cache, slots_[row].page, slots_[row].index, 0, nullptr, latent);
  });
  attend_all(cache, out, [&](const Unit& unit, int, float* query) {
    for (int i = 0; i < unit.tile.rows * group_; ++i, query += key_size(cache)) {
      const int row = unit.tile.row + i / group_, h = unit.kv_head * group_ + i % group_;
      const float* absorbed = row_of(in.absorbed, row) + h * rank;
      for (int c = 0; c < rank; ++c) query[c] = absorbed[c] * scale;
      std::fill(query + rank, query + cache.padded_size, 0.f);
      const float* rotary_part = row_of(in.q, row) + (h + 1) * in.query_size - rotary;
      rotate(rotary_part, row, scale, query + cache.padded_size);
    }
  });
}

// Each task turns its own copy of the queries, which costs less than a loop and its barrier.
template <class Queries>
void Attention::attend_all(const Cache& cache, const Activation& result,
                           const Queries& write_queries) {
  const HeadOutput out{kernels_, result, rows_, cache.head_size};
  pool_.run(static_cast<int>(tasks_.size()), [&](int index, int thread) {
    const auto [which, span] = tasks_[index];
    const Unit& unit = units_[which];
    float* own = private_.get() + thread * private_floats_;
    float* queries = own + 2 * partial_floats(tile_rows_);
    write_queries(unit, span, queries);
    if (span == kWhole) return attend_whole(cache, unit, queries, own, out);
    float* partial = split_.get() + unit.offset + span * partial_floats(unit.tile.rows);
    kernels_.attend(cache, unit.tile, unit.kv_head, span, queries, partial);
  });
  pool_.run(static_cast<int>(merges_.size()), [&](int index, int) {
    const auto [which, query] = merges_[index];
    const Unit& unit = units_[which];
    float* total = split_.get() + unit.offset + query * stride_;
    for (int span = 1; span < unit.spans; ++span) {
      merge(unit, query, span, total + span * partial_floats(unit.tile.rows), total);
    }
    finish(cache, unit, query, total, out);
  });
  out.all_written(pool_);
}

void Attention::attend_whole(const Cache& cache, const Unit& unit, const float* queries,
                             float* total, const HeadOutput& out) const {
  const int count = unit.tile.rows * group_;
  float* partial = total + partial_floats(unit.tile.rows);
  for (int span = 0; span < unit.spans; ++span) {
    kernels_.attend(cache, unit.tile, unit.kv_head, span, queries, span ? partial : total);
    for (int query = 0; query < count && span; ++query) {
      merge(unit, query, span, partial + query * stride_, total + query * stride_);
    }
  }
  for (int query = 0; query < count; ++query) {
    finish(cache, unit, query, total + query * stride_, out);
  }
}

void Attention::merge(const Unit& unit, int query, int span, const float* partial,
                      float* total) const {
  if (unit.tile.position + query / group_ >= start_of(span)) {
    kernels_.merge(partial, shape_.padded_size, total);
  }
}

void Attention::finish(const Cache& cache, const Unit& unit, int query, const float* total,
                       const HeadOutput& out) const {
  Softmax softmax;
  std::memcpy(&softmax, total + cache.padded_size, sizeof softmax);
  const int row = unit.tile.row + query / group_, head = unit.kv_head * group_ + query % group_;
  const float inverse = gain(cache) / softmax.mass;
  float* values = out.of(row, head);
  for (int c = 0; c < out.size; ++c) values[c] = total[c] * inverse;
  out.written(row, head);
}

}  // namespace finback
