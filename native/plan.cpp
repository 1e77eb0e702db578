#include "plan.h"

#include <algorithm>
#include <cmath>

#include "steps.h"

namespace finback {
namespace {

constexpr int kMaxRows = 65536, kMaxGroups = 16;

// Sizes come from a model's files, so multiplying them must not wrap.
bool fits(int64_t count, int64_t size, int width) {
  return count > 0 && size > 0 && count * size <= width;
}

bool all_below(std::span<const int32_t> values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return v >= 0 && v < limit; });
}

}  // namespace

Plan::Plan(Pool& pool, const Kernels& kernels, int max_rows)
    : pool_(pool), kernels_(kernels), max_rows_(max_rows) {
  require(max_rows > 0 && max_rows <= kMaxRows, "a pass has 1 to 65,536 rows");
  row_factors_.resize(max_rows);
}

void Plan::embed(Table table, Activation out) {
  require_floats({out});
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
  require_floats({out});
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
  require_floats({x, out});
  require(x.width == out.width && fits(groups, size, x.width),
          "a norm does not fit its activations");
  steps_.push_back([=, this] {
    const HeadOutput output{kernels_, out, rows_, size};
    pool_.run(rows_ * groups, [&](int task, int) {
      const int row = task / groups, group = task % groups;
      kernels_.rms_norm(row_of(x, row) + group * size, weight.data(), size, epsilon,
                        output.of(row, group));
      output.written(row, group);
    });
    output.all_written(pool_);
  });
}

void Plan::concat(Activation a, int a_width, Activation b, int b_width, Activation out) {
  require_floats({a, b, out});
  require(fits(1, a_width, a.width) && fits(1, b_width, b.width) && a_width <= out.width - b_width,
          "two activations do not fit side by side");
  steps_.push_back([=, this] {
    pool_.run(rows_, [&](int row, int) {
      std::copy_n(row_of(b, row), b_width, std::copy_n(row_of(a, row), a_width, row_of(out, row)));
      quantize_row(out, row);
    });
  });
}

void Plan::add(Activation a, Activation b, Activation out) {
  elementwise(a, b, out, [](const float* x, float* sum, int width) {
    for (int i = 0; i < width; ++i) sum[i] += x[i];
  });
}

void Plan::swiglu(Activation gate, Activation up, Activation out) {
  elementwise(gate, up, out, kernels_.swiglu);
}

void Plan::elementwise(Activation a, Activation b, Activation out,
                       void (*combine)(const float*, float*, int)) {
  require_floats({a, b, out});
  require(a.width == out.width && b.width == out.width, "two activations differ in width");
  steps_.push_back([=, this] {
    pool_.run(rows_, [&](int row, int) {
      std::copy_n(row_of(b, row), out.width, row_of(out, row));
      combine(row_of(a, row), row_of(out, row), out.width);
      quantize_row(out, row);
    });
  });
}

void Plan::matmul(Activation x, std::optional<SplitNorm> ends, std::vector<Projection> projections,
                  std::optional<Projection> gate) {
  require_room(x);
  if (ends) require_room(ends->lengths);
  for (const Projection& p : projections) {
    require_room(p.out);
    if (p.begins) require_room(p.begins->out), require_room(p.begins->lengths);
  }
  const MatmulStep step(pool_, kernels_, x, ends, std::move(projections), gate);
  for (const Share& share : step.shares()) shares_.push_back(share);
  steps_.push_back(
      [step, this] { step.run(rows_, patterns_.for_rows(rows_), row_factors_.data()); });
}

void Plan::attention(Cache cache, int pages, Heads in, Activation angles, float scale,
                     Activation out) {
  Attention* const attention = &use_cache(cache, pages);
  require_floats({in.q, in.k, in.v, angles, out});
  require(in.rotary_dim > 0 && in.rotary_dim % 2 == 0, "RoPE rotates values in pairs");
  require(fits(cache.heads, cache.head_size, std::min(in.q.width, out.width)) &&
              fits(cache.kv_heads, cache.head_size, std::min(in.k.width, in.v.width)) &&
              in.rotary_dim <= std::min(angles.width, cache.head_size),
          "attention does not fit its activations");
  steps_.push_back([=] { attention->run(cache, in, angles, scale, out); });
}

void Plan::latent_attention(Cache cache, int pages, Latents in, Activation angles, float scale,
                            Activation out) {
  Attention* const attention = &use_cache(cache, pages);
  require(!is_integer(cache.type), "an MLA cache holds floats");
  require_floats({in.q, in.absorbed, in.latent, angles, out});
  require(fits(cache.heads, cache.head_size, std::min(in.absorbed.width, out.width)) &&
              fits(cache.heads, in.query_size, in.q.width) && in.query_size >= cache.rotary &&
              in.latent.width >= cache.head_size + cache.rotary && angles.width >= cache.rotary,
          "attention does not fit its activations");
  steps_.push_back([=] { attention->run(cache, in, angles, scale, out); });
}

void Plan::require_room(const Activation& x) const {
  require(x.room >= max_rows_, "an activation has too few rows");
}

void Plan::require_floats(std::initializer_list<Activation> activations) const {
  for (const Activation& x : activations) {
    require_room(x);
    require(x.values, "an activation lacks its floats");
  }
}

Attention& Plan::use_cache(const Cache& cache, int pages) {
  require(cache.group >= 0 && cache.group < kMaxGroups, "there may be up to 16 cache groups");
  const auto found = std::find_if(attentions_.begin(), attentions_.end(), [&](const Attention& a) {
    return a.shape().window == cache.window && a.shape().group == cache.group;
  });
  Attention& attention = found != attentions_.end()
                             ? *found
                             : attentions_.emplace_back(pool_, kernels_, cache, max_rows_);
  require(attention.fits(cache), "all layers must have the same heads");
  if (cache.group >= std::ssize(page_counts_)) page_counts_.resize(cache.group + 1, kAny);
  page_counts_[cache.group] = std::min(page_counts_[cache.group], pages);
  caches_.push_back(cache);
  return attention;
}

void Plan::per_head(Activation x, int stride, int depth, Matrix weight, int heads, int size,
                    Activation out) {
  constexpr int kRows = 16, kWidest = 512;
  require_floats({x, out});
  const int width = weight.blocks * kBlock;
  require(fits(heads, stride, x.width) && fits(1, depth, std::min(stride, width)) &&
              width <= kWidest && fits(heads, size, out.width) &&
              heads * ceil_div(size, kPanel) == weight.panels,
          "the heads do not fit their matrix");
  require(weight.format != Format::kInt4Steps, "only a plain matmul takes stepped weights");
  const int panels = weight.panels / heads;
  steps_.push_back([=, this] {
    const HeadOutput output{kernels_, out, rows_, size};
    pool_.run(heads, [&](int head, int) {
      alignas(64) float values[kRows * kWidest];
      Block blocks[kRows * kWidest / kBlock];
      const Activation input{values, is_quantized(weight.format) ? blocks : nullptr, width};
      for (int row = 0; row < rows_; row += kRows) {
        const int rows = std::min(kRows, rows_ - row);
        for (int r = 0; r < rows; ++r) {
          float* end = std::copy_n(row_of(x, row + r) + head * stride, depth, row_of(input, r));
          std::fill_n(end, width - depth, 0.f);
          finback::quantize_row(kernels_, input, r, rows);
        }
        const AccessPattern pattern = patterns_.for_rows(rows_);
        for (int i = 0; i < panel_groups(panels, pattern); ++i) {
          Outputs outputs(kernels_, weight, panel_group(head * panels, panels, i, pattern), input,
                          rows, 0);
          outputs.each([&](int r, int panel, const float* line) {
            const int first = panel % panels * kPanel;
            std::copy_n(line, std::min(kPanel, size - first), output.of(row + r, head) + first);
          });
        }
        for (int r = 0; r < rows; ++r) output.written(row + r, head);
      }
    });
    output.all_written(pool_);
  });
}

void Plan::experts(Activation x, Activation scores, Routing routing, std::vector<Expert> experts,
                   std::optional<Clamp> clamp, Activation residual, Activation out) {
  require_room(x);
  require_floats({scores, residual, out});
  if (!experts_step_) experts_step_.emplace(pool_, kernels_, experts, routing, max_rows_);
  experts_step_->check(x, scores, routing, experts);
  require(residual.width == x.width && out.width == x.width, "experts change their input's width");
  require(!expert_cache_, "experts must be added before their cache");
  experts_.insert(experts_.end(), experts.begin(), experts.end());
  // Any thread may read any expert, so they are only spread evenly.
  for (size_t e = 0; e < experts.size(); ++e) {
    for (const Matrix& w : {experts[e].gate, experts[e].up, experts[e].down}) {
      shares_.push_back(
          {w.tiles, w.panels * panel_bytes(w), static_cast<int>(e % pool_.threads())});
    }
  }
  steps_.push_back([=, this] {
    experts_step_->run(x, scores, routing, experts, clamp, residual, out, rows_, patterns_,
                       expert_cache_ ? &*expert_cache_ : nullptr);
  });
}

void Plan::cache_experts(std::span<const uint8_t> file, int descriptor, std::span<uint8_t> memory) {
  std::vector<std::span<const uint8_t>> bytes;
  for (const Expert& expert : experts_) {
    require(expert.is_contiguous(), "an expert's matrices do not lie side by side");
    bytes.push_back(expert.bytes());
  }
  expert_cache_.emplace(file, descriptor, memory, bytes);
}

void Plan::select_rows(std::vector<std::pair<Activation, Activation>> copies) {
  for (const auto& [x, out] : copies) {
    require_floats({x, out});
    require(x.width == out.width, "a copy changes its width");
  }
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
  for (Attention& attention : attentions_) attention.prepare(batch, patterns_.kv_cache);
  for (size_t i = 0; i < steps_.size() && rows_ > 0; ++i) steps_[i]();
}

void Plan::move(int group, std::span<const std::pair<int64_t, int64_t>> moves) {
  require(group >= 0 && group < std::ssize(page_counts_), "there is no such cache group");
  const auto slot = [&](int64_t index) {
    return Slot{static_cast<int>(index / kPanel), static_cast<int>(index % kPanel)};
  };
  for (const auto& [from, to] : moves) {
    require(std::min(from, to) >= 0 && std::max(from, to) / kPanel < page_counts_[group],
            "a slot is outside the cache");
  }
  pool_.run(static_cast<int>(caches_.size()), [&](int layer, int) {
    if (caches_[layer].group != group) return;
    for (const auto& [from, to] : moves) kernels_.copy_slot(caches_[layer], slot(from), slot(to));
  });
}

// The kernels trust their indices, so a fault in the engine must stop here.
void Plan::check(const Batch& batch) const {
  require(batch.rows() <= max_rows_ && std::ssize(batch.wanted) <= max_rows_, "too many rows");
  require(batch.positions.size() == batch.tokens.size() &&
              (batch.parents.empty() || batch.parents.size() == batch.tokens.size()) &&
              batch.page_tables.size() >= page_counts_.size() && batch.sequences() >= 0 &&
              batch.page_starts.size() == batch.row_starts.size() && batch.row_starts[0] == 0 &&
              batch.row_starts.back() == batch.rows() &&
              all_below(batch.row_starts, batch.rows() + 1),
          "the batch's arrays disagree");
  for (const std::span<const int32_t> table : batch.page_tables) {
    require(all_below(batch.page_starts, static_cast<int>(table.size()) + 1),
            "the batch's arrays disagree");
  }
  require(all_below(batch.tokens, vocabulary_), "a token is outside the vocabulary");
  require(all_below(batch.wanted, batch.rows()), "a wanted row is outside the batch");
  for (int s = 0; s < batch.sequences(); ++s) {
    const int begin = batch.row_starts[s], rows = batch.row_starts[s + 1] - begin;
    const int64_t room = int64_t{kPanel} * (batch.page_starts[s + 1] - batch.page_starts[s]);
    require(rows > 0, "a sequence has no rows");
    const int64_t first = batch.positions[begin];
    require(first >= 0 && first + rows <= room, "a position has no page");
    check_pages(batch, s);
    require(rows <= kTreeRows || !batch.branches(s), "a tree has too many rows");
    for (int row = begin + 1; row < begin + rows; ++row) {
      const int parent = batch.parent(row);
      require(
          parent >= begin && parent < row && batch.positions[row] == batch.positions[parent] + 1,
          "a row does not follow an earlier one of its sequence");
    }
  }
}

void Plan::check_pages(const Batch& batch, int s) const {
  const int begin = batch.row_starts[s], root = batch.positions[begin];
  const int end = ceil_div(root + batch.row_starts[s + 1] - begin, kPanel);
  for (const Attention& attention : attentions_) {
    const Cache& cache = attention.shape();
    const int first = window_start(cache, root) / kPanel;
    require(
        all_below(batch.page_tables[cache.group].subspan(batch.page_starts[s] + first, end - first),
                  page_counts_[cache.group]),
        "a page is outside the cache");
  }
}

void Plan::quantize_row(const Activation& x, int row) const {
  finback::quantize_row(kernels_, x, row, rows_);
}

}  // namespace finback
