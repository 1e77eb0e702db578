// How weights and the KV cache are read from memory. No choice here changes a sum, and the best one
// differs between CPUs, so runners/native/tuning.py times the candidates on the user's machine.
#pragma once

#include "formats.h"

namespace finback {

constexpr int kMaxStreams = 4;
constexpr int kMaxPrefetchDistance = 16384;
constexpr int kTileRows = 32;  // the most rows that one call of a matmul kernel takes

struct AccessPattern {
  // How many distant runs of memory a thread reads alternately. With several, some cores keep more
  // memory requests in flight.
  int streams = kMaxStreams;
  // How many bytes ahead each stream is prefetched. Hardware prefetchers stop at page boundaries.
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
    // A prefill is bound by reading activations, which a group's panels share, and not by weights.
    if (rows > kTileRows) return {kMaxStreams, many_rows.prefetch_distance};
    return rows > kFewRows ? many_rows : few_rows;
  }
};

// A group of panels that a matmul reads alternately, one for each stream.
struct Panels {
  int first, stride = 1, count = 1, prefetch_distance = 0;

  constexpr int operator[](int index) const { return first + index * stride; }
};

static constexpr int panel_groups(int panels, AccessPattern pattern) {
  return ceil_div(panels, pattern.streams);
}

// Each panel of a group comes right after its counterpart in the previous group, so a thread that
// takes the groups in order reads each stream sequentially.
static constexpr Panels panel_group(int first, int panels, int index, AccessPattern pattern) {
  const int groups = panel_groups(panels, pattern);
  return {first + index, groups, ceil_div(panels - index, groups), pattern.prefetch_distance};
}

}  // namespace finback
