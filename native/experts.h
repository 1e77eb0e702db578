// Routed experts. A step's rows are grouped by expert, so that each weight is read once.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "pool.h"
#include "scratch.h"

namespace finback {

struct Expert {
  Matrix gate, up, down;
  // Each is empty, or padded to its matrix's panels.
  std::span<const float> gate_bias = {}, up_bias = {}, down_bias = {};
};

// A row takes the `chosen` experts whose sigmoid plus bias is highest, within the `kept_groups`
// whose two best add up to most. Their weights come from the sigmoid alone. With `softmax`, that of
// all experts' scores stands in for the sigmoid.
struct Routing {
  std::span<const float> bias;
  int groups, kept_groups, chosen;
  float gain;
  bool normalize, softmax;
};

// The working memory, which all layers share.
class ExpertsStep {
 public:
  ExpertsStep(Pool& pool, const Kernels& kernels, std::span<const Expert> experts,
              const Routing& routing, int max_rows);

  void check(const Activation& x, const Activation& scores, const Routing& routing,
             std::span<const Expert> experts) const;
  void run(const Activation& x, const Activation& scores, const Routing& routing,
           std::span<const Expert> experts, std::optional<Clamp> clamp, const Activation& residual,
           const Activation& out, int rows);

 private:
  struct Choice {
    int expert, row;
    float weight;
  };
  struct Group {  // the choices of one expert, which lie together once they are sorted
    int expert, first, count;
  };
  // One row for each choice, and each group's rows an activation of their own.
  struct Rows {
    Rows(size_t count, int width);
    Activation of(const Group& group, bool floats, bool quantized) const;

    int width;
    Scratch<float> values;
    Scratch<Block> blocks;
  };

  static void route(const float* scores, const Routing& routing, int row, Choice* choices);
  void sort(int count);
  Activation input_of(const Group& group, const Expert& expert) const;
  Activation middle_of(const Group& group, const Expert& expert) const;

  Pool& pool_;
  const Kernels& kernels_;
  const int chosen_;
  std::vector<Choice> choices_;
  std::vector<Group> groups_;
  Rows inputs_, middles_;
};

}  // namespace finback
