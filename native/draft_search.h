// Grows one request's tree of draft tokens for one step, best first.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "head_merger.h"
#include "ngram_proposer.h"

namespace finback {

struct Draft {
  int32_t token;
  int parent;         // an earlier draft, or -1 for the text's last token
  float probability;  // that this draft and all its ancestors are accepted
};

// The n-grams guess each node's children, which is cheap. A draft head is dear, so it revises only
// the nodes where that should pay, a few in each of its passes. After each, the tree is cut anew.
class DraftSearch {
 public:
  // Draft i must be likelier than break_even[i]. Each token's probability is multiplied by `trust`.
  // Without `branches`, the drafts form a chain.
  DraftSearch(NgramProposer& ngrams, std::vector<const History*> others,
              std::vector<float> break_even, float trust, bool branches);

  // The likeliest drafts so far, in order.
  const std::vector<Draft>& drafts() const { return drafts_; }

  // Picks at most `most` nodes for the head's next pass, or none if they would gain less than its
  // `cost`, a share of a step. `rescue_rate` is the share of the n-grams' misses that the head gets
  // right. Picked nodes are numbered from 0, the root, and each is returned as its token and its
  // parent's number.
  std::vector<std::pair<int32_t, int>> pick_for_head(int most, float rescue_rate, float cost);

  // Takes the head's likeliest tokens after each of the nodes that were picked last.
  void merge(const HeadMerger& merger, std::span<const std::vector<Scored>> tops, uint64_t seed,
             float temperature);

 private:
  struct Node {
    History::Entry entry;
    int parent, depth;
    int number = -1;  // among the nodes that were picked for the head
    bool expanded = false;
    std::vector<Guess> guesses = {};
    std::vector<int> children = {};  // the node of each guess, or -1 until it is drafted
  };

  void select();
  void expand(int node);
  int child(int node, int guess);

  NgramProposer& ngrams_;
  const std::vector<const History*> others_;
  const std::vector<float> break_even_;
  const float trust_;
  const bool branches_;
  std::vector<Node> nodes_;
  std::vector<Draft> drafts_;
  std::vector<int> drafted_, picked_;  // the nodes of the drafts, and of the head's current pass
  int numbered_ = 0;
};

}  // namespace finback
