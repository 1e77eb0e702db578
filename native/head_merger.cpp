#include "head_merger.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace finback {
namespace {

constexpr float kLeastLogprob = -12;

// Brings a log-probability to the range of the other features.
float scaled(float logprob) { return std::max(logprob, kLeastLogprob) / 4; }

}  // namespace

HeadMerger::HeadMerger(std::span<const float> network, std::span<const int32_t> vocabulary,
                       std::span<const int32_t> kinds)
    : network_(network),
      vocabulary_(vocabulary.begin(), vocabulary.end()),
      kinds_(kinds.begin(), kinds.end()) {
  for (const int32_t token : vocabulary) {
    require(token >= 0, "a token is negative");
    if (token >= std::ssize(in_vocabulary_)) in_vocabulary_.resize(static_cast<size_t>(token) + 1);
    in_vocabulary_[token] = true;
  }
}

void HeadMerger::merge(std::vector<Guess>& guesses, std::span<const Scored> top,
                       Place place) const {
  float features[kMergedCandidates * kMergeFeatures], total = 1;
  describe(guesses, top, place, features);
  for (size_t i = 0; i < guesses.size(); ++i)
    total += guesses[i].probability = network_.odds(features + i * kMergeFeatures);
  for (Guess& each : guesses) each.probability /= total;
}

void HeadMerger::describe(std::vector<Guess>& guesses, std::span<const Scored> top, Place place,
                          float* features) const {
  require(!top.empty() && top.size() <= kHeadCandidates, "a head gives 1 to 12 tokens");
  const size_t ngrams = guesses.size();
  float logprobs[kMergedCandidates], ngram_mass = 0, ngram_peak = 0, agreement = 0;
  bool listed[kMergedCandidates] = {};
  for (const auto [row, logprob] : top) {
    require(row >= 0 && row < std::ssize(vocabulary_), "a row is outside the head's vocabulary");
    size_t i = 0;
    while (i < guesses.size() && guesses[i].entry.token != vocabulary_[row]) ++i;
    if (i == guesses.size()) guesses.push_back({History::entry_of(vocabulary_[row], kinds_), 0});
    logprobs[i] = logprob, listed[i] = true;
    agreement += std::exp(logprob) * guesses[i].probability;
  }
  for (const Guess& each : guesses) {
    ngram_mass += each.probability;
    ngram_peak = std::max(ngram_peak, each.probability);
  }
  for (size_t i = 0; i < guesses.size(); ++i) {
    const int32_t token = guesses[i].entry.token;
    const float gumbel = -std::log(-std::log(uniform_noise(place.noise_key, token)));
    *features++ = listed[i];
    *features++ = scaled(listed[i] ? logprobs[i] : top.back().score);
    *features++ = listed[i] ? std::exp(logprobs[i]) : 0;
    *features++ = token < std::ssize(in_vocabulary_) && in_vocabulary_[token];
    *features++ = i < ngrams;
    *features++ = scaled(std::log(guesses[i].probability));
    *features++ = guesses[i].probability;
    *features++ = std::exp(top.front().score);
    *features++ = ngram_peak;
    *features++ = ngram_mass;
    *features++ = agreement;
    *features++ = 1 / static_cast<float>(1 + place.depth);
    *features++ = std::min(place.temperature, 2.f) * (gumbel - std::numbers::egamma_v<float>);
  }
}

}  // namespace finback
