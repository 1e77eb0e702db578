// Tokens, with an index of where each short run of them occurs.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace finback {

// Hash chains, as in LZ77: each position links to the last one that may have followed the same run.
class History {
 public:
  static constexpr std::array kOrders{1, 2, 3, 5};  // the lengths of the runs
  static constexpr int kMargin = 32;  // entries before the first, so that looking back is safe

  // A token and its kind, which it shares with those that play the same part, as numbers do.
  struct Entry {
    int32_t token, kind;
  };

  History();

  void append(Entry entry);
  int end() const { return static_cast<int>(entries_.size()); }
  const Entry* at(int position) const { return entries_.data() + position; }
  const Entry* last() const { return at(end()); }  // just past it

  // The last position that may follow the same kinds as `next` does, and the one before a given
  // position. Both are 0 if there is none.
  int latest(int chain, const Entry* next) const { return heads_[bucket(chain, next)]; }
  int earlier(int chain, int position) const { return links_[position][chain]; }

  // Of a token, with a few others that share its bucket.
  struct Use {
    int32_t count = 0, last = 0;
  };
  Use use(int32_t token) const { return uses_[token & (uses_.size() - 1)]; }

 private:
  size_t bucket(int chain, const Entry* next) const;
  void index(int position);

  std::vector<Entry> entries_;
  std::vector<std::array<int32_t, kOrders.size()>> links_;
  std::vector<int32_t> heads_;
  std::vector<Use> uses_;
};

}  // namespace finback
