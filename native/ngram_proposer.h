// Guesses a request's next token, from n-gram matches in its own text and in others.
#pragma once

#include <span>
#include <vector>

#include "candidates.h"
#include "draft_network.h"

namespace finback {

struct Guess {
  History::Entry entry;
  float probability;
};

class NgramProposer {
 public:
  NgramProposer(std::span<const float> network, int prompt_length);

  History& text() { return text_; }

  // Returns the tokens that may follow the text and then the draft tokens in `path`.
  std::vector<Guess> guess(std::span<const History* const> others,
                           std::span<const History::Entry> path);

  // For training: writes kCandidates next tokens, padded with -1, and their features.
  void describe(std::span<const History* const> others, int32_t* tokens, float* features);

 private:
  const DraftNetwork<kFeatures> network_;
  const int prompt_end_;
  History text_;
  Candidates candidates_;
  std::vector<History::Entry> context_;
};

}  // namespace finback
