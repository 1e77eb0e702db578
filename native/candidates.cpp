#include "candidates.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace finback {
namespace {

constexpr int kLongest = 16;  // tokens that are compared; a longer match says no more

// Within 0.03 of log2(1 + x) / 4, at a fraction of its cost.
float squash(float x) {
  return static_cast<float>(std::bit_cast<int32_t>(1 + x) - 0x3f800000) * 0x1p-25f;
}

}  // namespace

void Candidates::find(const Texts& texts, const History::Entry* next) {
  tallies_.clear();
  slots_.fill(-1);
  nearby_.fill(0);
  for (int i = 1; i <= History::kMargin; ++i) nearby_[next[-i].token & (nearby_.size() - 1)] = 1;
  votes_[0] = votes_[1] = 0;
  for (int p = 0; p < kProbeCount; ++p) {
    totals_[0][p] = totals_[1][p] = 0;
    int reach = kProbes[p].reach;
    probe(*texts.own, 0, p, next, reach);
    reach = 2 * kProbes[p].reach;
    for (const History* text : texts.others) probe(*text, 1, p, next, reach);
  }
  for (Tally& t : tallies_) {
    for (int s = 0; s < kSources; ++s) {
      for (int p = 0; p < kProbeCount; ++p) {
        t.rough += kProbes[p].weight * t.evidence[s].counts[p] / (totals_[s][p] + 1);
      }
    }
  }
  order_.resize(tallies_.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::partial_sort(order_.begin(), order_.begin() + size(), order_.end(), [&](int a, int b) {
    return std::pair(tallies_[a].rough, b) > std::pair(tallies_[b].rough, a);
  });
}

void Candidates::probe(const History& text, int source, int p, const History::Entry* next,
                       int& reach) {
  const auto [chain, gap, skip, most, weight] = kProbes[p];
  const History::Entry* run = next - gap;
  for (int at = text.latest(chain, run); at && reach > 0; at = text.earlier(chain, at), --reach) {
    const History::Entry* found = text.at(at);
    int loose = 0, exact = 0, agreeing = 0, shared = 0;
    while (loose < kLongest && found[-1 - loose].kind == run[-1 - loose].kind) ++loose;
    const int order = History::kOrders[chain];
    if (loose < order || at - order < History::kMargin || at + gap >= text.end()) continue;
    // Where the gap's tokens match too, another probe has found this place.
    found += skip;
    if (gap && found[-1].kind == next[-1].kind && found[-gap].kind == next[-gap].kind) continue;
    while (exact < kLongest && found[-1 - exact].token == next[-1 - exact].token) ++exact;
    for (int i = 1; i <= kLongest / 2; ++i) agreeing += found[-i].token == next[-i].token;
    for (int i = 1; i <= kLongest; ++i) shared += nearby_[found[-i].token & (nearby_.size() - 1)];
    Evidence& e = tally(*found).evidence[source];
    const float likeness = 1 + static_cast<float>(2 * agreeing + shared) / 6;
    const float vote = likeness * likeness * likeness * likeness * weight;
    e.counts[p] += 1, totals_[source][p] += 1;
    e.votes += vote, votes_[source] += vote;
    e.exact = std::max(e.exact, exact), e.loose = std::max(e.loose, gap ? 0 : loose);
    e.agreeing = std::max(e.agreeing, agreeing), e.shared = std::max(e.shared, shared);
    e.latest = std::max(e.latest, at);
  }
}

Candidates::Tally& Candidates::tally(History::Entry entry) {
  size_t slot = static_cast<uint32_t>(entry.token) * 0x9e3779b9u >> 21;
  while (slots_[slot] >= 0 && tallies_[slots_[slot]].entry.token != entry.token)
    slot = (slot + 1) % slots_.size();
  if (slots_[slot] < 0) {
    slots_[slot] = static_cast<int16_t>(tallies_.size());
    tallies_.push_back({entry, {}, 0});
  }
  return tallies_[slots_[slot]];
}

void Candidates::features(int index, const Texts& texts, float* out) const {
  const Tally& t = tallies_[order_[index]];
  for (int s = 0; s < kSources; ++s) {
    const Evidence& e = t.evidence[s];
    for (int p = 0; p < kProbeCount; ++p) {
      *out++ = e.counts[p] / (totals_[s][p] + 0.5f);
      *out++ = squash(totals_[s][p]);
    }
    *out++ = e.votes / (votes_[s] + 1);
    *out++ = squash(e.votes) / 2;
    for (const int length : {e.exact, e.loose, e.agreeing})
      *out++ = squash(static_cast<float>(length));
    *out++ = static_cast<float>(e.shared) / kLongest;
  }
  const int latest = t.evidence[0].latest, end = texts.own->end();
  const History::Use use = texts.own->use(t.entry.token);
  float count = 0, total = 1;
  for (const History* text : texts.others)
    count += text->use(t.entry.token).count, total += text->end();
  const auto recency = [&](int at) {
    return at ? 1 - squash(static_cast<float>(end - at)) / 4 : 0;
  };
  *out++ = recency(latest);
  *out++ = latest && latest < texts.prompt_end;
  *out++ = recency(use.last);
  *out++ = squash(static_cast<float>(use.count));
  *out++ = squash(2e4f * count / total) / 2;
  *out++ = squash(static_cast<float>(end - texts.prompt_end)) / 2;
}

}  // namespace finback
