// Finds candidate next tokens by n-gram lookup, and computes the features that score them.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "history.h"

namespace finback {

// One n-gram lookup: the n-gram ends `gap` tokens back, and the candidate is what came `skip`
// tokens after it. A gap lets a copied passage be followed past a changed or inserted word.
struct Probe {
  int chain, gap, skip;
  int reach;     // the maximum number of occurrences to read
  float weight;  // in the rough score that picks which candidates get features
};
constexpr Probe kProbes[] = {
    {3, 0, 0, 12, 3},    {2, 0, 0, 24, 2},    {1, 0, 0, 48, 1.5f}, {0, 0, 0, 96, 1},
    {0, 1, 1, 24, 0.3f}, {1, 1, 1, 12, 0.5f}, {1, 2, 2, 8, 0.3f},  {1, 1, 0, 8, 0.3f},
};
constexpr int kProbeCount = std::size(kProbes);

// Evidence is kept apart for the request's own text and for all other texts together.
constexpr int kSources = 2;
constexpr int kCandidates = 12;
constexpr int kFeatures = kSources * (2 * kProbeCount + 9);

struct Texts {
  const History* own;
  int prompt_end;
  std::span<const History* const> others;  // the newest first
};

class Candidates {
 public:
  // `next` points past the last tokens, of which History::kMargin must be readable.
  void find(const Texts& texts, const History::Entry* next);

  int size() const { return std::min(kCandidates, static_cast<int>(tallies_.size())); }
  History::Entry entry(int index) const { return tallies_[order_[index]].entry; }
  void features(int index, const Texts& texts, float* out) const;

 private:
  // Statistics over the matches that a candidate followed.
  struct Evidence {
    float counts[kProbeCount], votes;
    int exact, loose, agreeing, shared, latest;  // each is the maximum over the matches
  };
  struct Tally {
    History::Entry entry;
    Evidence evidence[kSources];
    float rough;
  };

  void probe(const History& text, int source, int probe, const History::Entry* next, int& reach);
  Tally& tally(History::Entry entry);

  std::vector<Tally> tallies_;
  std::vector<int> order_;
  std::array<int16_t, 2048> slots_;   // a hash table of indices into `tallies_`
  std::array<uint8_t, 1024> nearby_;  // by token hash: whether it occurred recently
  float totals_[kSources][kProbeCount], votes_[kSources];
};

}  // namespace finback
