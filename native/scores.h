// Passes over one row of a vocabulary's scores, shared among threads.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "pool.h"
#include "scratch.h"

namespace finback {

struct Scored {
  int32_t token;
  float score;
};

// The vocabulary is cut into slices at fixed places, so no result depends on the threads. `scan`
// finds the maximum of each group of tokens, so later passes can skip nearly all groups.
class Scores {
 public:
  // Without a pool, the caller does all the work.
  Scores(Pool* pool, const Kernels& kernels, int vocabulary);

  // Calls task(index, thread) for each index below `count`.
  template <class Task>
  void each(int count, const Task& task) {
    if (pool_) return pool_->run(count, task);
    for (int i = 0; i < count; ++i) task(i, 0);
  }

  // Calls task(first token, count) for each slice.
  template <class Task>
  void each_slice(const Task& task) {
    each(static_cast<int>(slices_.size()),
         [&](int i, int) { task(i * kSlice, lesser(kSlice, vocabulary_ - i * kSlice)); });
  }

  // Sets the scores that the methods below read, and finds their maxima. Returns whether all are
  // finite.
  bool scan(const float* scores);
  Scored highest() const;
  // Returns the top `count` scores, unsorted. Ties go to the lowest tokens.
  std::span<Scored> best(int count);
  // Gives each token the weight exp((score - highest) * scale), and returns the total.
  double weigh(float scale);

  // Samples by the weights from `weigh`. Returns -1 if all are NaN.
  int32_t sample(uint64_t key, int top_k, float top_p, float min_p);

 private:
  static constexpr int kGroup = 64, kSlice = 16 * kGroup;

  struct alignas(64) Slice {
    std::span<Scored> candidates;
    Scored winner;  // its highest score, and later its Gumbel-max winner
    double mass;
    bool finite;
  };

  Slice& slice_at(int token) { return slices_[token / kSlice]; }
  void gather(int first, int count, float least_score, const float* values, float least);
  Scored best_winner() const;
  double mass() const;

  Pool* const pool_;
  const Kernels& kernels_;
  const int vocabulary_, groups_;
  const float* scores_ = nullptr;
  Scored highest_{};
  float scale_ = 1;
  std::vector<Slice> slices_;
  Scratch<float> peaks_, ranked_peaks_, weights_;
  Scratch<Scored> candidates_;
};

constexpr auto better = [](const Scored& a, const Scored& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
};

// SplitMix64's step.
constexpr uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The sampler's noise depends only on a request's seed, the position and the token.
constexpr uint64_t noise_key(uint64_t seed, int position) { return mix(mix(seed) + position); }
constexpr float uniform_noise(uint64_t key, int32_t token) {
  return (static_cast<float>(mix(key + token) >> 41) + 0.5f) * 0x1p-23f;
}

}  // namespace finback
