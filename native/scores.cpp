#include "scores.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace finback {
namespace {

constexpr Scored kNoToken{-1, -INFINITY};

// Gumbel-max, in the form that needs one logarithm: the largest weight / -log(uniform) wins.
Scored gumbel_max(std::span<const Scored> candidates, uint64_t key) {
  Scored winner = kNoToken;
  for (const Scored& c : candidates) {
    const float uniform = uniform_noise(key, c.token);
    if (c.score < winner.score * (1 - uniform)) continue;  // -log(u) >= 1 - u, so it cannot win
    const float perturbed = c.score / -std::log(uniform);
    if (perturbed > winner.score) winner = {c.token, perturbed};
  }
  return winner;
}

}  // namespace

Scores::Scores(Pool* pool, const Kernels& kernels, int vocabulary)
    : pool_(pool),
      kernels_(kernels),
      vocabulary_(vocabulary),
      groups_(ceil_div(vocabulary, kGroup)),
      slices_(ceil_div(vocabulary, kSlice)),
      peaks_(groups_),
      ranked_peaks_(groups_),
      weights_(groups_ * kGroup),
      candidates_(vocabulary) {}

bool Scores::scan(const float* scores) {
  scores_ = scores;
  each_slice([&](int first, int count) {
    Slice& slice = slice_at(first);
    slice.finite = kernels_.peaks(scores + first, count, kGroup, peaks_.get() + first / kGroup);
    const float* peaks = peaks_.get() + first / kGroup;
    const float* top = std::max_element(peaks, peaks + ceil_div(count, kGroup));
    slice.winner = {first + static_cast<int>(top - peaks) * kGroup, *top};
  });
  highest_ = best_winner();
  if (int32_t& token = highest_.token; token >= 0) {
    while (token + 1 < vocabulary_ && scores[token] != highest_.score) ++token;
  }
  return std::all_of(slices_.begin(), slices_.end(), [](const Slice& s) { return s.finite; });
}

Scored Scores::highest() const { return highest_; }

std::span<Scored> Scores::best(int count) {
  count = std::min(count, vocabulary_);
  Scored *const first = candidates_.get(), *last = first;
  if (count < 1) return {};
  // At least `count` groups reach the count-th highest maximum, so no lower score is in the top.
  float least = -FLT_MAX;
  if (count <= groups_) {
    float* peaks = ranked_peaks_.get();
    std::copy_n(peaks_.get(), groups_, peaks);
    std::nth_element(peaks, peaks + count - 1, peaks + groups_, std::greater());
    least = std::max(least, peaks[count - 1]);
  }
  each_slice([&](int start, int size) { gather(start, size, least, scores_, least); });
  for (const Slice& slice : slices_) {
    for (const Scored& candidate : slice.candidates) *last++ = candidate;
  }
  if (last - first > count) std::nth_element(first, first + count, last, better);
  for (int token = 0; last - first < count && token < vocabulary_; ++token) {
    if (scores_[token] == -INFINITY) *last++ = {token, -INFINITY};
  }
  return {first, std::min(last, first + count)};
}

double Scores::weigh(float scale) {
  scale_ = scale;
  each_slice([&](int first, int count) {
    slice_at(first).mass = kernels_.exponentiate(scores_ + first, count, highest_.score, scale,
                                                 weights_.get() + first);
  });
  return mass();
}

int32_t Scores::sample(uint64_t key, int top_k, float top_p, float min_p) {
  const float* weights = weights_.get();
  double total = mass();
  if (top_k > 0 && top_k < vocabulary_) {
    const std::span<Scored> top = best(top_k);
    std::sort(top.begin(), top.end(), better);
    total = 0;
    for (Scored& c : top) total += c.score = weights[c.token];
    const auto slight = [&](const Scored& c) { return c.score < min_p; };
    for (Slice& slice : slices_) slice.candidates = {}, slice.winner = kNoToken;
    slices_[0].candidates = {top.begin(), std::remove_if(top.begin(), top.end(), slight)};
    slices_[0].winner = gumbel_max(slices_[0].candidates, key);
  } else {
    // All the tokens below this together weigh less than top-p leaves out.
    const float slight = static_cast<float>((1 - top_p) * total / vocabulary_);
    const float least = std::min(1.f, std::max({min_p, slight, 1e-12f}));
    const float least_score = highest_.score + (std::log(least) - 1) / scale_;
    each_slice([&](int first, int count) {
      gather(first, count, least_score, weights, least);
      slice_at(first).winner = gumbel_max(slice_at(first).candidates, key);
    });
  }

  // Top-p without a sort. If the Gumbel-max winner lies in the nucleus, it is the nucleus's winner
  // too. Otherwise it is dropped with every token that is no likelier, and Gumbel-max runs again on
  // the same noise.
  while (true) {
    const int32_t winner = best_winner().token;
    if (winner < 0 || top_p >= 1 || weights[winner] == 1) return winner;
    each_slice([&](int first, int) {
      Slice& slice = slice_at(first);
      const auto behind = [&](const Scored& c) { return c.score <= weights[winner]; };
      const auto begin = slice.candidates.begin();
      slice.candidates = {begin, std::remove_if(begin, slice.candidates.end(), behind)};
      slice.mass = 0;
      for (const Scored& c : slice.candidates) slice.mass += c.score;
    });
    if (const double ahead = mass(); ahead == 0 || ahead < top_p * total) return winner;
    each_slice([&](int first, int) {
      slice_at(first).winner = gumbel_max(slice_at(first).candidates, key);
    });
  }
}

// Sets a slice's candidates to its tokens whose value reaches `least`. It skips the groups whose
// maximum is below `least_score`.
void Scores::gather(int first, int count, float least_score, const float* values, float least) {
  Scored *const begin = candidates_.get() + first, *end = begin;
  for (int group = first; group < first + count; group += kGroup) {
    if (peaks_.get()[group / kGroup] < least_score) continue;
    for (int token = group; token < std::min(group + kGroup, vocabulary_); ++token) {
      *end = {token, values[token]};
      end += values[token] >= least;
    }
  }
  slice_at(first).candidates = {begin, end};
}

Scored Scores::best_winner() const {
  Scored top = kNoToken;
  for (const Slice& slice : slices_) {
    if (slice.winner.score > top.score) top = slice.winner;
  }
  return top;
}

double Scores::mass() const {
  double total = 0;
  for (const Slice& slice : slices_) total += slice.mass;
  return total;
}

}  // namespace finback
