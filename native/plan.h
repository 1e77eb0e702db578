// A forward pass as a list of steps over buffers that the caller owns.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "attention.h"

namespace finback {

// out = x * weight + bias + residual, where the last two may be null.
struct Projection {
  Matrix weight;
  const float* bias;
  const float* residual;
  Activation out;
};

// Every method but `run` appends a step.
class Plan {
 public:
  Plan(Pool& pool, const Kernels& kernels, int max_rows);

  void embed(Table table, Activation out);
  // Cosines, then sines, of each row's position times each frequency.
  void angles(std::span<const float> frequencies, float gain, Activation out);
  // Normalises each of the first `groups` runs of weight.size() columns.
  void norm(Activation x, std::span<const float> weight, int groups, float epsilon, Activation out);
  // Several products of one input, as one loop.
  void linear(Activation x, std::vector<Projection> projections);
  // silu(gate) * up, written to up.out.
  void gated(Activation x, Projection gate, Projection up);
  void attention(Cache cache, int pages, Activation q, Activation k, Activation v,
                 Activation angles, float scale, Activation out);
  // Copies each first to its second, keeping only the wanted rows, on which later steps then run.
  void narrow(std::vector<std::pair<Activation, Activation>> copies);

  void run(const Batch& batch);

 private:
  void check(const Batch& batch) const;
  void quantize_row(const Activation& x, int row) const;
  void project(const Projection& p, int panel, const Activation& x, int row, int rows,
               float* tile) const;
  void emit(const Activation& out, int panel, int row, int rows, const float* tile) const;

  Pool& pool_;
  const Kernels& kernels_;
  const int max_rows_;
  int vocabulary_ = std::numeric_limits<int>::max(), pages_ = std::numeric_limits<int>::max();
  std::optional<Attention> attention_;
  std::vector<std::function<void()>> steps_;

  Batch batch_;
  int rows_ = 0;
};

}  // namespace finback
