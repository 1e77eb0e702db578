// Converts rows of fixed-size records, such as GGUF's blocks, into tiles by a list of bit moves.
#pragma once

#include <cstdint>
#include <span>

namespace finback {

// Some bits of a record's 32-bit `word` go to an element of `size` bytes. The elements of a panel's
// 32 rows lie side by side from `offset` on. Moves to one element are consecutive.
struct BitMove {
  int32_t offset, size;
  uint32_t flip;        // bits of the element that are inverted at the end
  int32_t word, shift;  // to the left, or if negative to the right
  uint32_t mask;        // after the shift
};

struct Records {
  const uint8_t* data;  // [row][record]
  int rows, count, bytes;
};

// Writes [panel][record] runs of `tile_bytes`. Rows past the last are read as zeros.
void retile(const Records& in, std::span<const BitMove> moves, int tile_bytes, uint8_t* out);

}  // namespace finback
