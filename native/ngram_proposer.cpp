#include "ngram_proposer.h"

#include <algorithm>
#include <cmath>

#include "steps.h"

namespace finback {

NgramProposer::NgramProposer(std::span<const float> network, int prompt_length)
    : network_(network.begin(), network.end()), prompt_end_(History::kMargin + prompt_length) {
  require(network.size() == kNetworkSize, "the network has another size");
}

std::vector<Draft> NgramProposer::propose(std::span<const History* const> others,
                                          std::span<const float> break_even, float trust,
                                          bool branches) {
  const Texts texts{&text_, prompt_end_, others};
  std::vector<Draft> drafts;
  tree_.clear();
  frontier_.clear();
  for (const float threshold : break_even) {
    if (!branches) frontier_.clear();
    // No child is likelier than its parent, so an unlikely draft is not expanded.
    if ((drafts.empty() ? 1 : drafts.back().probability) * trust > threshold) {
      expand(texts, static_cast<int>(tree_.size()) - 1, trust);
    }
    const auto best = std::max_element(
        frontier_.begin(), frontier_.end(),
        [](const Node& a, const Node& b) { return a.draft.probability < b.draft.probability; });
    if (best == frontier_.end() || !(best->draft.probability > threshold)) break;
    tree_.push_back(*best);
    drafts.push_back(best->draft);
    frontier_.erase(best);
  }
  return drafts;
}

void NgramProposer::expand(const Texts& texts, int parent, float trust) {
  context_.assign(text_.last() - History::kMargin, text_.last());
  for (int node = parent; node >= 0; node = tree_[node].draft.parent) {
    context_.insert(context_.begin() + History::kMargin,
                    {tree_[node].draft.token, tree_[node].kind});
  }
  candidates_.find(texts, context_.data() + context_.size());
  float odds[kCandidates], features[kFeatures], total = 1;
  for (int i = 0; i < candidates_.size(); ++i) {
    candidates_.features(i, texts, features);
    total += odds[i] = std::exp(std::min(score(features), 30.f));
  }
  const float reach = trust * (parent < 0 ? 1 : tree_[parent].draft.probability);
  for (int i = 0; i < candidates_.size(); ++i) {
    const auto [token, kind] = candidates_.entry(i);
    frontier_.push_back({{token, parent, reach * odds[i] / total}, kind});
  }
}

float NgramProposer::score(const float* features) const {
  const float *biases = &network_[kFeatures * kHidden], *second = biases + kHidden;
  float hidden[kHidden], total = network_.back();
  std::copy_n(biases, kHidden, hidden);
  for (int f = 0; f < kFeatures; ++f) {
    for (int h = 0; h < kHidden; ++h) hidden[h] += features[f] * network_[f * kHidden + h];
  }
  for (int h = 0; h < kHidden; ++h) total += std::max(hidden[h], 0.f) * second[h];
  return total;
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
