#include "history.h"

namespace finback {

History::History()
    : entries_(kMargin, {-1, -1}), links_(kMargin), heads_(1 << 14), uses_(1 << 12) {}

void History::append(Entry entry) {
  entries_.push_back(entry);
  links_.emplace_back();
  if (entries_.size() <= uses_.size()) return index(end() - 1);
  heads_.assign(4 * heads_.size(), 0);
  uses_.assign(4 * uses_.size(), {});
  for (int position = kMargin; position < end(); ++position) index(position);
}

size_t History::bucket(int chain, const Entry* next) const {
  uint64_t hash = chain;
  for (int i = 1; i <= kOrders[chain]; ++i) {
    hash = (hash << 20 ^ hash >> 44 ^ static_cast<uint32_t>(next[-i].kind)) * 0x9e3779b97f4a7c15;
  }
  // Each chain has a part of the table, so that a link never leads into another chain.
  const size_t part = heads_.size() / kOrders.size();
  return chain * part + (hash >> 32 & (part - 1));
}

void History::index(int position) {
  for (size_t chain = 0; chain < kOrders.size(); ++chain) {
    int32_t& head = heads_[bucket(static_cast<int>(chain), at(position))];
    links_[position][chain] = head;
    head = position;
  }
  Use& use = uses_[entries_[position].token & (uses_.size() - 1)];
  use = {use.count + 1, position};
}

}  // namespace finback
