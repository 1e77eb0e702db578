// Merges a draft head's likeliest tokens with the n-grams' guesses, into calibrated probabilities.
#pragma once

#include <span>
#include <vector>

#include "draft_network.h"
#include "ngram_proposer.h"
#include "scores.h"

namespace finback {

constexpr int kHeadCandidates = 12;
constexpr int kMergedCandidates = kCandidates + kHeadCandidates;
constexpr int kMergeFeatures = 13;

// Where in a tree a token is guessed, and the noise with which the model will sample there.
struct Place {
  int depth;
  uint64_t noise_key;
  float temperature;
};

class HeadMerger {
 public:
  // `vocabulary` has the token of each row of the head's output layer. `kinds` is History's.
  HeadMerger(std::span<const float> network, std::span<const int32_t> vocabulary,
             std::span<const int32_t> kinds);

  // Appends the head's tokens that the n-grams' `guesses` lack, and sets all their probabilities.
  // `top` holds rows of the head's output layer with their log-probabilities, likeliest first.
  void merge(std::vector<Guess>& guesses, std::span<const Scored> top, Place place) const;

  // Appends as `merge` does, and writes the features of each guess.
  void describe(std::vector<Guess>& guesses, std::span<const Scored> top, Place place,
                float* features) const;

 private:
  const DraftNetwork<kMergeFeatures> network_;
  const std::vector<int32_t> vocabulary_, kinds_;
  std::vector<bool> in_vocabulary_;
};

}  // namespace finback
