// A sequence of tokens, with an index of its n-grams.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace finback {

// Hash chains, as in LZ77: each position links to the last one whose n-gram had the same hash.
class History {
 public:
  static constexpr std::array kOrders{1, 2, 3, 5};  // the n of each chain's n-grams
  static constexpr int kMargin = 32;  // entries before the first, so that looking back is safe

  // A token and its kind. Tokens of one kind, such as all numbers, match each other.
  struct Entry {
    int32_t token, kind;
  };

  // Tokens past the end of `kinds` are each a kind of their own.
  static Entry entry_of(int32_t token, std::span<const int32_t> kinds) {
    return {token, token < std::ssize(kinds) ? kinds[token] : token};
  }

  History();

  void append(Entry entry);
  int end() const { return static_cast<int>(entries_.size()); }
  const Entry* at(int position) const { return entries_.data() + position; }
  const Entry* last() const { return at(end()); }  // one past the last entry

  // `latest` returns the last position whose n-gram may match the one before `next`, and `earlier`
  // the previous position in the same chain. Both return 0 if there is none.
  int latest(int chain, const Entry* next) const { return heads_[bucket(chain, next)]; }
  int earlier(int chain, int position) const { return links_[position][chain]; }

  // How often and where a token last occurred, merged with the few others in its hash bucket.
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
