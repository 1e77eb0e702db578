// Dividing a batch's attention among threads.
#pragma once

#include <atomic>
#include <vector>

#include "batch.h"
#include "kernels/kernels.h"
#include "pool.h"
#include "scratch.h"

namespace finback {

// What latent attention reads. Each head of `q` ends in its rotary part, and so does `latent`.
struct Latents {
  Activation q, absorbed, latent;
  int query_size;
  const float* norm;
  float epsilon;
  bool interleaved;  // rope turns the pairs (2i, 2i + 1)
};

// Two KV heads cannot feed many threads, so a sequence with few rows is split into its spans,
// and whoever finishes the last of them merges all. A prefill has tiles enough, and each task
// merges its spans as it goes. Both make the same merges in the same order.
class Attention {
 public:
  Attention(Pool& pool, const Kernels& kernels, const Cache& shape, int max_rows);

  bool fits(const Cache& cache) const;

  // Lists the tasks, once for all layers.
  void prepare(const Batch& batch);

  // Applies rope, writes the new keys and values, and attends.
  void run(const Cache& cache, const Activation& q, const Activation& k, const Activation& v,
           const Activation& angles, float scale, const Activation& out);
  void run(const Cache& cache, const Latents& in, const Activation& angles, float scale,
           const Activation& out);

 private:
  static constexpr int kWhole = -1;

  struct Unit {  // one tile under one KV head
    QueryTile tile;
    int kv_head, spans;
    size_t offset;  // of its partial results, if it is split
  };
  struct Task {
    int unit, span;
  };
  struct Slot {
    int page, index;
  };

  void add_tile(const QueryTile& tile, bool split);
  void attend_all(const Cache& cache, const Activation& out);
  void attend(const Cache& cache, Task task, int thread, const Activation& out);
  float* queries(int kv_head, int row) const;
  size_t partial_floats(int rows) const;

  Pool& pool_;
  const Kernels& kernels_;
  const Cache shape_;
  const int max_rows_, group_, tile_rows_;
  std::vector<Slot> slots_;
  std::vector<Unit> units_;
  std::vector<Task> tasks_;
  std::vector<std::atomic<int>> spans_done_;
  const size_t split_room_;  // tiles that find it full stay whole
  size_t split_floats_ = 0;
  int rows_ = 0;
  Scratch<float> queries_;  // [kv head][row][group][head size], so that a tile's lie together
  Scratch<float> split_, private_;
};

}  // namespace finback
