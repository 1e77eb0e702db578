#include "matmul_step.h"

#include <cmath>

#include "simd/common.h"

namespace finback {
namespace {

void require_shapes(const Activation& x, const Projection& p) {
  require(x.width == p.weight.blocks * kBlock && p.out.width == p.weight.panels * kPanel,
          "a matrix does not fit its activations");
  require(is_quantized(p.weight.format) ? x.blocks != nullptr : x.values != nullptr,
          "a matmul's input lacks the form that its weights need");
}

void require_shapes(const Activation& x, const SplitNorm& norm) {
  require(norm.size > 0 && std::ssize(norm.weight) == x.width && norm.out.width == x.width &&
              norm.lengths.values && norm.lengths.width >= x.width / kPanel,
          "a norm does not fit its activations");
}

// These lie apart from the weights, so each panel would else wait for memory once it is computed.
void prefetch_vectors(const Projection& p, Panels panels) {
  const float* vectors[] = {p.bias, p.out.factors, p.begins ? p.begins->weight.data() : nullptr,
                            p.begins ? p.begins->out.factors : nullptr};
  for (const float* vector : vectors) {
    for (int i = 0; vector && i < panels.count; ++i) {
      FINBACK_PREFETCH(vector + panels[i] * kPanel);
      FINBACK_PREFETCH(vector + panels[i] * kPanel + kPanel / 2);
    }
  }
}

}  // namespace

MatmulStep::MatmulStep(Pool& pool, const Kernels& kernels, Activation x,
                       std::optional<SplitNorm> ends, std::vector<Projection> projections,
                       std::optional<Projection> gate)
    : pool_(pool),
      kernels_(kernels),
      x_(x),
      ends_(ends),
      projections_(std::move(projections)),
      gate_(gate) {
  for (const Projection& p : projections_) {
    require_shapes(x, p);
    if (p.begins) require_shapes(p.out, *p.begins);
    require(!gate || gate->out.width == p.out.width, "a gate does not fit its matmul");
  }
  if (gate) require_shapes(x, *gate);
  if (ends) require_shapes(x, *ends);
  partition();
}

// Each thread gets a run of panels with an equal part of the bytes. The pool's shares are equal
// in number, so empty tasks fill up the shorter ones.
void MatmulStep::partition() {
  size_t total = 0, before = 0;
  for (const Projection& p : projections_) total += p.weight.panels * panel_bytes(p.weight);
  std::vector<std::vector<Task>> owned(pool_.threads());
  for (int index = 0; index < std::ssize(projections_); ++index) {
    const Matrix& w = projections_[index].weight;
    const size_t bytes = panel_bytes(w);
    const auto owner = [&](int panel) {
      return (before + panel * bytes + bytes / 2) * owned.size() / total;
    };
    for (int first = 0, end = 0; first < w.panels; first = end) {
      while (end < w.panels && owner(end) == owner(first)) ++end;
      for (int i = 0; i < ceil_div(end - first, kGroupPanels); ++i) {
        owned[owner(first)].push_back({index, panel_group(first, end - first, i)});
      }
      for (const Matrix* m : {&w, gate_ ? &gate_->weight : nullptr}) {
        if (!m) continue;
        shares_.push_back({m->tiles + first * panel_bytes(*m), (end - first) * panel_bytes(*m),
                           static_cast<int>(owner(first))});
      }
    }
    before += w.panels * bytes;
  }
  size_t most = 0;
  for (const auto& tasks : owned) most = std::max(most, tasks.size());
  for (auto& tasks : owned) {
    tasks.resize(most, {0, {.first = 0, .count = 0}});
    tasks_.insert(tasks_.end(), tasks.begin(), tasks.end());
  }
}

void MatmulStep::run(int rows) const {
  const int tiles = ceil_div(rows, kTileRows);
  pool_.run(static_cast<int>(tasks_.size()) * tiles, [&](int index, int) {
    const Task& task = tasks_[index / tiles];
    if (task.panels.count) run(task, index % tiles * kTileRows, rows);
  });
}

void MatmulStep::run(const Task& task, int row, int total) const {
  float factors[kTileRows];
  for (int r = 0; r < std::min(kTileRows, total - row) && ends_; ++r) {
    const float* lengths = row_of(ends_->lengths, row + r);
    const float squares = kernels_.dot(lengths, lengths, x_.width / kPanel);
    factors[r] = 1 / std::sqrt(squares / static_cast<float>(ends_->size) + ends_->epsilon);
  }
  const Projection& p = projections_[task.projection];
  prefetch_vectors(p, task.panels);
  if (gate_) prefetch_vectors(*gate_, task.panels);
  Outputs outputs(kernels_, p.weight, task.panels, x_, total, row);
  complete(outputs, p, factors);
  if (gate_) {
    Outputs gates(kernels_, gate_->weight, task.panels, x_, total, row);
    complete(gates, *gate_, factors);
    kernels_.swiglu(gates.values, outputs.values, outputs.size());
  }
  outputs.each([&](int r, int panel, float* __restrict line) {
    emit(kernels_, p.out, total, r, panel, line);
    if (!p.begins) return;
    row_of(p.begins->lengths, r)[panel] = std::sqrt(kernels_.dot(line, line, kPanel));
    for (int i = 0; i < kPanel; ++i) line[i] *= p.begins->weight[panel * kPanel + i];
    emit(kernels_, p.begins->out, total, r, panel, line);
  });
}

void MatmulStep::complete(Outputs& outputs, const Projection& p, const float* factors) const {
  outputs.each([&](int row, int panel, float* __restrict line) {
    const auto add = [&](const float* more) {
      for (int i = 0; i < kPanel; ++i) line[i] += more[panel * kPanel + i];
    };
    if (ends_) {
      for (int i = 0; i < kPanel; ++i) line[i] *= factors[row - outputs.row];
    }
    if (p.bias) add(p.bias);
    if (p.residual) add(p.residual + static_cast<size_t>(row) * p.out.width);
  });
}

}  // namespace finback
