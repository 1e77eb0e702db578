// The input of one forward pass.
#pragma once

#include <cstdint>
#include <span>

namespace finback {

// Sequence s owns the rows from row_starts[s] up to row_starts[s + 1], at consecutive positions,
// and the page table from page_starts[s] up to page_starts[s + 1].
struct Batch {
  std::span<const int32_t> tokens, positions, row_starts, pages, page_starts;
  std::span<const int32_t> wanted;  // the rows whose outputs are needed

  int rows() const { return static_cast<int>(tokens.size()); }
  int sequences() const { return static_cast<int>(row_starts.size()) - 1; }
};

}  // namespace finback
