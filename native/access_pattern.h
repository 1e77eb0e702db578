// How weights and the KV cache are read from memory. No choice here changes a sum, and the best one
// differs between CPUs, so runners/native/tuning.py times the candidates on the user's machine.
#pragma once

#include "formats.h"

namespace finback {

constexpr int kMaxStreams = 4;
constexpr int kMaxPrefetchDistance = 16384;
constexpr int kTileRows = 32;  // the most rows that one call of a matmul kernel takes

struct AccessPattern {
  // Distant runs of memory that a thread reads in turns. Some cores keep more requests in flight
  // so.
  int streams = kMaxStreams;
  // Bytes ahead in each stream. Hardware prefetchers stop at page ends, and fall short without it.
  int prefetch_distance = 1024;
};

static constexpr bool is_valid(AccessPattern pattern) {
  return pattern.streams > 0 && pattern.streams <= kMaxStreams && pattern.prefetch_distance >= 0 &&
         pattern.prefetch_distance <= kMaxPrefetchDistance;
}

struct AccessPatterns {
  static constexpr int kFewRows = 4;

  AccessPattern few_rows, many_rows, kv_cache;

  constexpr AccessPattern for_rows(int rows) const {
    // A prefill waits for its activations, which the panels of a group share, and not for weights.
    if (rows > kTileRows) return {kMaxStreams, many_rows.prefetch_distance};
    return rows > kFewRows ? many_rows : few_rows;
  }
};

// A group of panels that a matmul reads in turns, one for each stream.
struct Panels {
  int first, stride = 1, count = 1, prefetch_distance = 0;

  constexpr int operator[](int index) const { return first + index * stride; }
};

static constexpr int panel_groups(int panels, AccessPattern pattern) {
  return ceil_div(panels, pattern.streams);
}

// Each panel of a group follows its like in the group before, so a thread that takes the groups in
// order reads each stream sequentially.
static constexpr Panels panel_group(int first, int panels, int index, AccessPattern pattern) {
  const int groups = panel_groups(panels, pattern);
  return {first + index, groups, ceil_div(panels - index, groups), pattern.prefetch_distance};
}

}  // namespace finback
