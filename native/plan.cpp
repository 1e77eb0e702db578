#include "plan.h"

#include <algorithm>
#include <cmath>

#include "steps.h"

namespace finback {
namespace {

void require_shapes(const Activation& x, const Projection& p) {
  require(x.width == p.weight.blocks * kBlock && p.out.width == p.weight.panels * kPanel,
          "a matrix does not fit its activations");
  require(is_quantized(p.weight.format) ? x.blocks != nullptr : x.values != nullptr,
          "a product's input lacks the form that its weights need");
}

bool all_below(std::span<const int32_t> values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return v >= 0 && v < limit; });
}

}  // namespace

Plan::Plan(Pool& pool, const Kernels& kernels, int max_rows)
    : pool_(pool), kernels_(kernels), max_rows_(max_rows) {}

void Plan::embed(Table table, Activation out) {
  require(out.width == table.blocks * kBlock, "a table does not fit its output");
  vocabulary_ = std::min(vocabulary_, table.rows);
  steps_.push_back([=, this] {
    pool_.run(rows_, [&](int row, int) {
      kernels_.read_row(table, batch_.tokens[row], row_of(out, row));
      quantize_row(out, row);
    });
  });
}

void Plan::angles(std::span<const float> frequencies, float gain, Activation out) {
  require(2 * std::ssize(frequencies) <= out.width, "the angles do not fit their output");
  steps_.push_back([=, this] {
    pool_.run(rows_, [&](int row, int) {
      float *cosines = row_of(out, row), *sines = cosines + frequencies.size();
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const float angle = static_cast<float>(batch_.positions[row]) * frequencies[i];
        cosines[i] = std::cos(angle) * gain;
        sines[i] = std::sin(angle) * gain;
      }
    });
  });
}

void Plan::norm(Activation x, std::span<const float> weight, int groups, float epsilon,
                Activation out) {
  const int size = static_cast<int>(weight.size());
  require(x.width == out.width && groups * size <= x.width, "a norm does not fit its activations");
  steps_.push_back([=, this] {
    pool_.run(rows_, [&](int row, int) {
      for (int i = 0; i < groups * size; i += size) {
        kernels_.rms_norm(row_of(x, row) + i, weight.data(), size, epsilon, row_of(out, row) + i);
      }
      quantize_row(out, row);
    });
  });
}

void Plan::concat(Activation a, int a_width, Activation b, int b_width, Activation out) {
  require(a_width <= a.width && b_width <= b.width && a_width + b_width <= out.width,
          "two activations do not fit side by side");
  steps_.push_back([=, this] {
    pool_.run(rows_, [&](int row, int) {
      std::copy_n(row_of(b, row), b_width, std::copy_n(row_of(a, row), a_width, row_of(out, row)));
      quantize_row(out, row);
    });
  });
}

void Plan::linear(Activation x, std::vector<Projection> projections) {
  int panels = 0;
  for (const Projection& p : projections) {
    require_shapes(x, p);
    panels += p.weight.panels;
  }
  steps_.push_back([=, this] {
    pool_.run(panels, [&](int panel, int) {
      const Projection* p = projections.data();
      for (; panel >= p->weight.panels; ++p) panel -= p->weight.panels;
      for (int row = 0; row < rows_; row += kTileRows) {
        alignas(64) float tile[kTileRows * kPanel];
        const int rows = std::min(kTileRows, rows_ - row);
        project(*p, panel, x, row, rows, tile);
        emit(kernels_, p->out, rows_, panel, row, rows, tile);
      }
    });
  });
}

void Plan::gated(Activation x, Projection gate, Projection up) {
  gate.out = up.out;
  require_shapes(x, gate);
  require_shapes(x, up);
  steps_.push_back([=, this] {
    pool_.run(up.weight.panels, [&](int panel, int) {
      for (int row = 0; row < rows_; row += kTileRows) {
        alignas(64) float gates[kTileRows * kPanel], tile[kTileRows * kPanel];
        const int rows = std::min(kTileRows, rows_ - row);
        project(gate, panel, x, row, rows, gates);
        project(up, panel, x, row, rows, tile);
        kernels_.swiglu(gates, tile, rows * kPanel);
        emit(kernels_, up.out, rows_, panel, row, rows, tile);
      }
    });
  });
}

void Plan::attention(Cache cache, int pages, Activation q, Activation k, Activation v,
                     Activation angles, float scale, Activation out) {
  use_cache(cache, pages);
  require(std::min(q.width, out.width) >= cache.heads * cache.head_size &&
              std::min(k.width, v.width) >= cache.kv_heads * cache.head_size &&
              angles.width >= cache.head_size,
          "attention does not fit its activations");
  steps_.push_back([=, this] {
    attention_->run(cache, q, k, v, angles, scale, out);
    if (out.blocks) pool_.run(rows_, [&](int row, int) { quantize_row(out, row); });
  });
}

void Plan::latent_attention(Cache cache, int pages, Latents in, Activation angles, float scale,
                            Activation out) {
  use_cache(cache, pages);
  require(std::min(in.absorbed.width, out.width) >= cache.heads * cache.head_size &&
              in.q.width >= cache.heads * in.query_size && in.query_size >= cache.rotary &&
              in.latent.width >= cache.head_size + cache.rotary && angles.width >= cache.rotary,
          "attention does not fit its activations");
  steps_.push_back([=, this] { attention_->run(cache, in, angles, scale, out); });
}

void Plan::use_cache(const Cache& cache, int pages) {
  if (!attention_) attention_.emplace(pool_, kernels_, cache, max_rows_);
  require(attention_->fits(cache), "all layers must have the same heads");
  pages_ = std::min(pages_, pages);
}

void Plan::per_head(Activation x, int stride, int depth, Matrix weight, int heads, int size,
                    Activation out) {
  constexpr int kRows = 16, kWidest = 512;
  const int panels = ceil_div(size, kPanel), width = weight.blocks * kBlock;
  require(heads * stride <= x.width && depth <= std::min(stride, width) && width <= kWidest &&
              heads * panels == weight.panels && heads * size <= out.width,
          "the heads do not fit their matrix");
  steps_.push_back([=, this] {
    pool_.run(heads, [&](int head, int) {
      alignas(64) float values[kRows * kWidest], tile[kRows * kPanel];
      Block blocks[kRows * kWidest / kBlock];
      const Activation input{values, is_quantized(weight.format) ? blocks : nullptr, width};
      for (int row = 0; row < rows_; row += kRows) {
        const int rows = std::min(kRows, rows_ - row);
        for (int r = 0; r < rows; ++r) {
          float* end = std::copy_n(row_of(x, row + r) + head * stride, depth, row_of(input, r));
          std::fill_n(end, width - depth, 0.f);
          finback::quantize_row(kernels_, input, r, rows);
        }
        for (int first = 0; first < size; first += kPanel) {
          kernels_.product(weight, head * panels + first / kPanel, input, rows, 0, rows, tile);
          for (int r = 0; r < rows; ++r) {
            std::copy_n(tile + r * kPanel, std::min(kPanel, size - first),
                        row_of(out, row + r) + head * size + first);
          }
        }
      }
    });
    if (out.blocks) pool_.run(rows_, [&](int row, int) { quantize_row(out, row); });
  });
}

void Plan::experts(Activation x, Activation scores, Routing routing, std::vector<Expert> experts,
                   Activation residual, Activation out) {
  if (!mixture_) mixture_.emplace(pool_, kernels_, experts, routing, max_rows_);
  mixture_->check(x, scores, routing, experts);
  require(residual.width == x.width && out.width == x.width, "experts change their input's width");
  steps_.push_back([=, this] { mixture_->run(x, scores, routing, experts, residual, out, rows_); });
}

void Plan::narrow(std::vector<std::pair<Activation, Activation>> copies) {
  for (const auto& [x, out] : copies) require(x.width == out.width, "a copy changes its width");
  steps_.push_back([=, this] {
    rows_ = static_cast<int>(batch_.wanted.size());
    pool_.run(rows_, [&](int row, int) {
      for (const auto& [x, out] : copies) {
        std::copy_n(row_of(x, batch_.wanted[row]), x.width, row_of(out, row));
        quantize_row(out, row);
      }
    });
  });
}

void Plan::run(const Batch& batch) {
  check(batch);
  batch_ = batch;
  rows_ = batch.rows();
  if (attention_) attention_->prepare(batch);
  for (size_t i = 0; i < steps_.size() && rows_ > 0; ++i) steps_[i]();
}

// The kernels trust their indices, so a fault in the engine must stop here.
void Plan::check(const Batch& batch) const {
  require(batch.rows() <= max_rows_ && std::ssize(batch.wanted) <= max_rows_, "too many rows");
  require(batch.positions.size() == batch.tokens.size() && batch.sequences() >= 0 &&
              batch.page_starts.size() == batch.row_starts.size() && batch.row_starts[0] == 0 &&
              batch.row_starts.back() == batch.rows() &&
              all_below(batch.row_starts, batch.rows() + 1) &&
              all_below(batch.page_starts, static_cast<int>(batch.pages.size()) + 1),
          "the batch's arrays disagree");
  require(all_below(batch.tokens, vocabulary_), "a token is outside the vocabulary");
  require(all_below(batch.pages, pages_), "a page is outside the cache");
  require(all_below(batch.wanted, batch.rows()), "a wanted row is outside the batch");
  for (int s = 0; s < batch.sequences(); ++s) {
    const int begin = batch.row_starts[s], rows = batch.row_starts[s + 1] - begin;
    const int room = (batch.page_starts[s + 1] - batch.page_starts[s]) * kPanel;
    require(rows > 0, "a sequence has no rows");
    require(all_below(batch.positions.subspan(begin, rows), room) &&
                batch.positions[begin] + rows <= room,
            "a position has no page");
  }
}

void Plan::quantize_row(const Activation& x, int row) const {
  finback::quantize_row(kernels_, x, row, rows_);
}

void Plan::project(const Projection& p, int panel, const Activation& x, int row, int rows,
                   float* tile) const {
  kernels_.product(p.weight, panel, x, rows_, row, rows, tile);
  const auto add = [&](const float* more, size_t stride) {
    for (int r = 0; r < rows; ++r) {
      const float* line = more + (row + r) * stride + panel * kPanel;
      for (int i = 0; i < kPanel; ++i) tile[r * kPanel + i] += line[i];
    }
  };
  if (p.bias) add(p.bias, 0);
  if (p.residual) add(p.residual, p.out.width);
}

}  // namespace finback
