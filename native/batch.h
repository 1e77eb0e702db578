// The input of one forward pass.
#pragma once

#include <cstdint>
#include <span>

namespace finback {

// Sequence s owns the rows from row_starts[s] up to row_starts[s + 1], and the page table from
// page_starts[s] up to page_starts[s + 1]. Its rows are cached at consecutive slots.
struct Batch {
  std::span<const int32_t> tokens, positions, row_starts, pages, page_starts;
  std::span<const int32_t> wanted;  // the rows whose outputs are needed
  // For trees: the earlier row that each one follows. Empty where each follows the one before.
  std::span<const int32_t> parents = {};
  // The page table of layers with a window, if they have their own. It is laid out as `pages` is,
  // and only the entries within the rows' windows are read.
  std::span<const int32_t> window_pages = {};

  std::span<const int32_t> table(bool slides) const {
    return slides && !window_pages.empty() ? window_pages : pages;
  }

  int parent(int row) const { return parents.empty() ? row - 1 : parents[row]; }
  bool branches(int sequence) const {
    for (int row = row_starts[sequence] + 1; row < row_starts[sequence + 1]; ++row) {
      if (parent(row) != row - 1) return true;
    }
    return false;
  }
  int rows() const { return static_cast<int>(tokens.size()); }
  int sequences() const { return static_cast<int>(row_starts.size()) - 1; }
};

}  // namespace finback
