// Draft tokens for one request, from what followed its last tokens in its own text and in others.
#pragma once

#include <span>
#include <vector>

#include "candidates.h"

namespace finback {

// A small network scores each candidate by its features. A softmax over those scores, with a zero
// for every other token together, gives the chances. Its weights lie as [kFeatures + 2][kHidden]:
// the first layer, its biases and the second layer. The second layer's bias comes last.
constexpr int kHidden = 32;
constexpr int kNetworkSize = (kFeatures + 2) * kHidden + 1;

struct Draft {
  int32_t token;
  int parent;    // an earlier draft, or -1 for the text's last token
  float chance;  // that it is accepted, with all that lead to it
};

class Guesser {
 public:
  Guesser(std::span<const float> network, int prompt_length);

  History& text() { return text_; }

  // The likeliest drafts, in that order, as long as draft i has more than a chance of floors[i].
  // Each token's chance is multiplied by `trust`. Without `branches`, they make a chain.
  std::vector<Draft> propose(std::span<const History* const> others, std::span<const float> floors,
                             float trust, bool branches);

  // To fit the network: kCandidates tokens for the next one, or -1, and their features.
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
