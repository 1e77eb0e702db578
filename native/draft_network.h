// The small networks that turn a draft candidate's features into its probability.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "steps.h"

namespace finback {

constexpr int kHidden = 32;

// One hidden layer scores each candidate. A softmax over those scores, with a logit of zero for all
// other tokens together, gives the probabilities. The weights are laid out as
// [kInputs + 2][kHidden]: the first layer, its biases and the second layer. The second layer's bias
// comes last.
template <int kInputs>
class DraftNetwork {
 public:
  explicit DraftNetwork(std::span<const float> weights) : weights_(weights.begin(), weights.end()) {
    require(weights.size() == (kInputs + 2) * kHidden + 1, "the network has another size");
  }

  // Returns the exponential of a candidate's score.
  float odds(const float* features) const {
    const float *biases = &weights_[kInputs * kHidden], *second = biases + kHidden;
    float hidden[kHidden], score = weights_.back();
    std::copy_n(biases, kHidden, hidden);
    for (int f = 0; f < kInputs; ++f) {
      for (int h = 0; h < kHidden; ++h) hidden[h] += features[f] * weights_[f * kHidden + h];
    }
    for (int h = 0; h < kHidden; ++h) score += std::max(hidden[h], 0.f) * second[h];
    return std::exp(std::min(score, 30.f));
  }

 private:
  const std::vector<float> weights_;
};

}  // namespace finback
