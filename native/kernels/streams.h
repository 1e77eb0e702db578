// Reading weights from memory, a few panels at a time.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace finback {
namespace {

// Hardware prefetchers stop at page ends and leave a core well short of its share of bandwidth.
constexpr size_t kPrefetchDistance = 1024;  // bytes, in each panel
constexpr size_t kLine = 64;

template <size_t Bytes>
FINBACK_INLINE void prefetch(const void* address) {
  FINBACK_UNROLL for (size_t i = 0; i < Bytes; i += kLine) {
    FINBACK_PREFETCH(static_cast<const char*>(address) + i);
  }
}

// The first tile of each panel of a group.
struct GroupTiles {
  const uint8_t* first;
  size_t stride;
  int count;

  const uint8_t* operator[](int index) const { return first + index * stride; }
};

}  // namespace
}  // namespace finback
