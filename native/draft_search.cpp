#include "draft_search.h"

#include <algorithm>
#include <functional>

namespace finback {

DraftSearch::DraftSearch(NgramProposer& ngrams, std::vector<const History*> others,
                         std::vector<float> break_even, float trust, bool branches)
    : ngrams_(ngrams),
      others_(std::move(others)),
      break_even_(std::move(break_even)),
      trust_(trust),
      branches_(branches) {
  nodes_.push_back({ngrams.text().last()[-1], -1, 0});
  select();
}

void DraftSearch::select() {
  struct Offer {
    Draft draft;
    int node, guess;
  };
  std::vector<Offer> frontier;
  drafts_.clear();
  drafted_.clear();
  for (const float threshold : break_even_) {
    if (!branches_) frontier.clear();
    const int last = static_cast<int>(drafts_.size()) - 1, node = last < 0 ? 0 : drafted_[last];
    // No child is likelier than its parent, so an unlikely draft is not expanded.
    if (const float reach = trust_ * (last < 0 ? 1 : drafts_[last].probability);
        reach > threshold) {
      expand(node);
      for (int i = 0; const auto& [entry, probability] : nodes_[node].guesses)
        frontier.push_back({{entry.token, last, reach * probability}, node, i++});
    }
    const auto best = std::max_element(
        frontier.begin(), frontier.end(),
        [](const Offer& a, const Offer& b) { return a.draft.probability < b.draft.probability; });
    if (best == frontier.end() || !(best->draft.probability > threshold)) break;
    drafts_.push_back(best->draft);
    drafted_.push_back(child(best->node, best->guess));
    frontier.erase(best);
  }
}

void DraftSearch::expand(int node) {
  if (std::exchange(nodes_[node].expanded, true)) return;
  std::vector<History::Entry> path(nodes_[node].depth);
  for (int at = node; at > 0; at = nodes_[at].parent) path[nodes_[at].depth - 1] = nodes_[at].entry;
  nodes_[node].guesses = ngrams_.guess(others_, path);
}

int DraftSearch::child(int node, int guess) {
  nodes_[node].children.resize(nodes_[node].guesses.size(), -1);
  if (nodes_[node].children[guess] < 0) {
    nodes_[node].children[guess] = static_cast<int>(nodes_.size());
    nodes_.push_back({nodes_[node].guesses[guess].entry, node, nodes_[node].depth + 1});
  }
  return nodes_[node].children[guess];
}

std::vector<std::pair<int32_t, int>> DraftSearch::pick_for_head(int most, float rescue_rate,
                                                                float cost) {
  // The drafts that pay raise the step's speed, and with it the probability that a new one needs.
  float tokens = 1, time = 1, bar = 0;
  for (size_t i = 0; i < break_even_.size(); ++i) {
    bar = break_even_[i] * tokens / time;
    if (i == drafts_.size() || drafts_[i].probability <= bar) break;
    tokens += drafts_[i].probability, time += break_even_[i];
    bar = drafts_[i].probability;  // in a full tree, a new draft must displace the last
  }

  std::vector<std::pair<float, int>> gains;
  for (int draft = -1; draft < std::ssize(drafts_); ++draft) {
    const int index = draft < 0 ? 0 : drafted_[draft];
    const Node& node = nodes_[index];
    const float reach = draft < 0 ? 1 : drafts_[draft].probability;
    const bool has_state = draft < 0 || nodes_[node.parent].number >= 0;
    if (!node.expanded || node.number >= 0 || !has_state || reach <= bar) continue;
    float missed = 1;
    for (const Guess& guess : node.guesses) missed = std::min(missed, 1 - guess.probability);
    // Only the part of a child's probability that clears the bar is a gain.
    gains.emplace_back(missed * rescue_rate * (reach - bar) * (reach - bar) / reach, index);
  }
  std::sort(gains.begin(), gains.end(), std::greater());
  gains.resize(std::min<size_t>(gains.size(), std::max(most, 0)));
  float total = 0;
  for (const auto& [gain, index] : gains) total += gain;

  std::vector<std::pair<int32_t, int>> picks;
  picked_.clear();
  if (!(total > cost * tokens / time)) return picks;
  for (const auto& [gain, index] : gains) {
    Node& node = nodes_[index];
    node.number = numbered_++;
    picked_.push_back(index);
    picks.emplace_back(node.entry.token, index ? nodes_[node.parent].number : -1);
  }
  return picks;
}

void DraftSearch::merge(const HeadMerger& merger, std::span<const std::vector<Scored>> tops,
                        uint64_t seed, float temperature) {
  require(tops.size() == picked_.size(), "the head's pass had other rows");
  const int length = ngrams_.text().end() - History::kMargin;
  for (size_t i = 0; i < tops.size(); ++i) {
    Node& node = nodes_[picked_[i]];
    const Place place{node.depth, noise_key(seed, length + node.depth), temperature};
    if (!tops[i].empty()) merger.merge(node.guesses, tops[i], place);
  }
  picked_.clear();
  select();
}

}  // namespace finback
