// Proposes draft tokens for one request, from n-gram matches in its own text and in others.
#pragma once

#include <span>
#include <vector>

#include "candidates.h"

namespace finback {

// A small network scores each candidate by its features. A softmax over those scores, with a logit
// of zero for all other tokens together, gives the probabilities. The weights are laid out as
// [kFeatures + 2][kHidden]: the first layer, its biases and the second layer. The second layer's
// bias comes last.
constexpr int kHidden = 32;
constexpr int kNetworkSize = (kFeatures + 2) * kHidden + 1;

struct Draft {
  int32_t token;
  int parent;         // an earlier draft, or -1 for the text's last token
  float probability;  // that this draft and all its ancestors are accepted
};

class NgramProposer {
 public:
  NgramProposer(std::span<const float> network, int prompt_length);

  History& text() { return text_; }

  // Returns the likeliest drafts in order, for as long as draft i is likelier than break_even[i].
  // Each token's probability is multiplied by `trust`. Without `branches`, the drafts form a chain.
  std::vector<Draft> propose(std::span<const History* const> others,
                             std::span<const float> break_even, float trust, bool branches);

  // For training: writes kCandidates next tokens, padded with -1, and their features.
  void describe(std::span<const History* const> others, int32_t* tokens, float* features);

 private:
  struct Node {
    Draft draft;
    int32_t kind;
  };

  void expand(const Texts& texts, int parent, float trust);
  float score(const float* features) const;

  const std::vector<float> network_;
  const int prompt_end_;
  History text_;
  Candidates candidates_;
  std::vector<Node> tree_, frontier_;
  std::vector<History::Entry> context_;
};

}  // namespace finback
