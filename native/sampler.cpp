#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace finback {
namespace {

constexpr int kRefinedRows = 256;

// SplitMix64's step.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Gumbel-max, in the form that needs one logarithm: the largest weight / -log(uniform) wins.
Scored race(std::span<const Scored> candidates, uint64_t key) {
  Scored winner = candidates[0];
  float record = 0;
  for (const Scored& c : candidates) {
    const float uniform = (static_cast<float>(mix(key + c.token) >> 41) + 0.5f) * 0x1p-23f;
    if (c.score < record * (1 - uniform)) continue;  // -log(u) >= 1 - u, so it cannot win
    const float pace = c.score / -std::log(uniform);
    if (pace > record) record = pace, winner = c;
  }
  return winner;
}

constexpr auto better = [](const Scored& a, const Scored& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
};

}  // namespace

Sampler::Sampler(Pool& pool, const Kernels& kernels, Activation logits, int vocabulary,
                 std::optional<Refinement> refinement)
    : pool_(pool),
      kernels_(kernels),
      logits_(logits),
      vocabulary_(vocabulary),
      refinement_(refinement) {
  const int width = refinement ? refinement->input.width : 0;
  if (vocabulary < 1 || vocabulary > logits.width ||
      (refinement &&
       (vocabulary > refinement->table.rows || width != refinement->table.blocks * kBlock))) {
    throw std::invalid_argument("the vocabulary does not fit the output layer");
  }
  for (int i = 0; i < pool.threads(); ++i) {
    workspaces_.push_back({Scratch<float>(logits.width), Scratch<float>(logits.width),
                           Scratch<float>(width), Scratch<Scored>(vocabulary)});
  }
}

std::vector<Choice> Sampler::sample(std::span<const Draw> draws) {
  const auto outside = [&](int32_t token) { return token < 0 || token >= logits_.width; };
  for (const Draw& draw : draws) {
    const auto& bias = draw.settings->bias;
    if (std::any_of(draw.banned.begin(), draw.banned.end(), outside) ||
        std::any_of(draw.history.begin(), draw.history.end(), outside) ||
        std::any_of(bias.begin(), bias.end(), [&](auto entry) { return outside(entry.first); }) ||
        (!draw.mask.empty() && std::ssize(draw.mask) * 32 < vocabulary_)) {
      throw std::invalid_argument("a history, bias or mask does not fit the vocabulary");
    }
  }
  std::vector<Choice> choices(draws.size());
  pool_.run(static_cast<int>(draws.size()), [&](int row, int thread) {
    choices[row] = choose(draws[row], row, workspaces_[thread]);
  });
  return choices;
}

Choice Sampler::choose(const Draw& draw, int row, Workspace& work) const {
  float* logits = logits_.values + static_cast<size_t>(row) * logits_.width;
  if (!kernels_.finite(logits, vocabulary_)) return {{kNotFinite, 0}, {}};
  if (refinement_) refine(adjust(draw, logits, work.scores.get()), row, logits, work);
  const float* scores = adjust(draw, logits, work.scores.get());
  Choice choice{{draw_token(draw, scores, work), 0}, {}};

  if (draw.settings->logprobs >= 0 && choice.picked.token >= 0) {
    const float* basis = draw.settings->logprobs_after_penalties ? scores : logits;
    const float peak = kernels_.largest(basis, vocabulary_);
    const float log_mass =
        std::log(kernels_.exponentiate(basis, vocabulary_, peak, 1, work.weights.get()));
    choice.picked.score = basis[choice.picked.token] - peak - log_mass;
    for (const Scored& top : best(basis, draw.settings->logprobs, work)) {
      choice.best.push_back({top.token, top.score - peak - log_mass});
    }
  }
  return choice;
}

// Penalties, bias and mask. Returns the logits themselves where there are none.
const float* Sampler::adjust(const Draw& draw, const float* logits, float* scores) const {
  const Settings& s = *draw.settings;
  if (draw.history.empty() && s.bias.empty() && draw.banned.empty() && draw.mask.empty())
    return logits;
  std::copy_n(logits, logits_.width, scores);
  // These two start from the logit, so a token that occurs twice is still penalised once.
  const auto repeated = [&](int32_t token) {
    const float logit = logits[token];
    return logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
  };
  const auto reply =
      draw.history.subspan(std::min<size_t>(draw.prompt_length, draw.history.size()));
  for (const int32_t token : draw.history) scores[token] = repeated(token);
  for (const int32_t token : reply) scores[token] = repeated(token) - s.presence_penalty;
  for (const int32_t token : reply) scores[token] -= s.frequency_penalty;
  for (const auto& [token, bias] : s.bias) scores[token] += bias;
  for (const int32_t token : draw.banned) scores[token] = -INFINITY;
  if (!draw.mask.empty()) {
    for (int token = 0; token < vocabulary_; ++token) {
      scores[token] = draw.mask[token / 32] >> token % 32 & 1 ? scores[token] : -INFINITY;
    }
  }
  return scores;
}

void Sampler::refine(const float* scores, int row, float* logits, Workspace& work) const {
  const auto& [table, input] = *refinement_;
  const float* x = input.values + static_cast<size_t>(row) * input.width;
  for (const Scored& top : best(scores, kRefinedRows, work)) {
    kernels_.read_row(table, top.token, work.row.get());
    logits[top.token] = kernels_.dot(work.row.get(), x, input.width);
  }
}

int32_t Sampler::draw_token(const Draw& draw, const float* scores, Workspace& work) const {
  const Settings& s = *draw.settings;
  const float peak = kernels_.largest(scores, vocabulary_);
  if (peak == -INFINITY) return kNothingAllowed;
  if (s.temperature < 1e-5f || peak == INFINITY) {
    return static_cast<int32_t>(std::find(scores, scores + vocabulary_, peak) - scores);
  }

  float* weights = work.weights.get();
  double mass = kernels_.exponentiate(scores, vocabulary_, peak, 1 / s.temperature, weights);
  Scored *const first = work.candidates.get(), *last = first;
  if (s.top_k > 0 && s.top_k < vocabulary_) {
    mass = 0;
    for (const Scored& top : best(scores, s.top_k, work)) {
      mass += weights[top.token];
      if (weights[top.token] >= s.min_p) *last++ = {top.token, weights[top.token]};
    }
  } else {
    // All the tokens below this together weigh less than top-p leaves out.
    const float slight = static_cast<float>((1 - s.top_p) * mass / vocabulary_);
    const float least = std::min(1.f, std::max({s.min_p, slight, 1e-12f}));
    for (int token = 0; token < vocabulary_; ++token) {
      if (weights[token] >= least) *last++ = {token, weights[token]};
    }
  }

  // Top-p without a sort: a winner that lies in the nucleus has won there too. One that does not
  // leaves, with all that are no likelier, and the race is run again on the same noise.
  const uint64_t key = mix(mix(s.seed) + draw.position);
  while (true) {
    const Scored winner = race({first, last}, key);
    if (s.top_p >= 1) return winner.token;
    last = std::remove_if(first, last, [&](const Scored& c) { return c.score <= winner.score; });
    double ahead = 0;
    for (const Scored* c = first; c < last; ++c) ahead += c->score;
    if (first == last || ahead < s.top_p * mass) return winner.token;
  }
}

// The highest scores in order; of equal ones, the lowest tokens.
std::span<Scored> Sampler::best(const float* scores, int count, Workspace& work) const {
  count = std::min(count, vocabulary_);
  Scored* heap = work.candidates.get();
  for (int token = 0; token < count; ++token) heap[token] = {token, scores[token]};
  std::make_heap(heap, heap + count, better);
  for (int token = count; token < vocabulary_ && count > 0; ++token) {
    if (scores[token] <= heap[0].score) continue;
    std::pop_heap(heap, heap + count, better);
    heap[count - 1] = {token, scores[token]};
    std::push_heap(heap, heap + count, better);
  }
  std::sort_heap(heap, heap + count, better);
  return {heap, heap + count};
}

}  // namespace finback
