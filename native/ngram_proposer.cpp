#include "ngram_proposer.h"

namespace finback {

NgramProposer::NgramProposer(std::span<const float> network, int prompt_length)
    : network_(network), prompt_end_(History::kMargin + prompt_length) {}

std::vector<Guess> NgramProposer::guess(std::span<const History* const> others,
                                        std::span<const History::Entry> path) {
  const Texts texts{&text_, prompt_end_, others};
  context_.assign(text_.last() - History::kMargin, text_.last());
  context_.insert(context_.end(), path.begin(), path.end());
  candidates_.find(texts, context_.data() + context_.size());
  std::vector<Guess> guesses(candidates_.size());
  float features[kFeatures], total = 1;
  for (int i = 0; i < candidates_.size(); ++i) {
    candidates_.features(i, texts, features);
    guesses[i] = {candidates_.entry(i), network_.odds(features)};
    total += guesses[i].probability;
  }
  for (Guess& each : guesses) each.probability /= total;
  return guesses;
}

void NgramProposer::describe(std::span<const History* const> others, int32_t* tokens,
                             float* features) {
  const Texts texts{&text_, prompt_end_, others};
  candidates_.find(texts, text_.last());
  for (int i = 0; i < kCandidates; ++i) {
    tokens[i] = i < candidates_.size() ? candidates_.entry(i).token : -1;
    if (i < candidates_.size()) candidates_.features(i, texts, features + i * kFeatures);
  }
}

}  // namespace finback
