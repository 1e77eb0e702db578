#include "expert_cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "steps.h"

#if !defined(_WIN32)
#include <unistd.h>
#endif

namespace finback {
namespace {

constexpr int kReaders = 8;
constexpr double kHalfLife = 0.5;  // the half-life of a use, in calls of `hold` for each slot

size_t aligned_up(size_t bytes) {
  return (bytes + ExpertCache::kAlignment - 1) / ExpertCache::kAlignment * ExpertCache::kAlignment;
}

}  // namespace

ExpertCache::ExpertCache(std::span<const uint8_t> file, int descriptor, std::span<uint8_t> memory,
                         std::span<const std::span<const uint8_t>> experts)
    : file_(file), descriptor_(descriptor), memory_(memory.data()) {
  for (const std::span<const uint8_t> expert : experts) {
    require(
        expert.data() >= file.data() && expert.data() + expert.size() <= file.data() + file.size(),
        "an expert lies outside its file");
    slot_bytes_ = std::max(slot_bytes_, aligned_up(expert.size()) + kAlignment);
    entries_[expert.data()];
  }
  require(slot_bytes_ > 0 && memory.size() >= slot_bytes_, "there is no room for an expert");
  slots_.resize(std::min(memory.size() / slot_bytes_, entries_.size()));
  try {
    for (int i = 0; i < kReaders; ++i) readers_.emplace_back([this] { serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

ExpertCache::~ExpertCache() { stop(); }

void ExpertCache::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  asked_.notify_all();
  for (std::thread& reader : readers_) reader.join();
}

void ExpertCache::release() { ++round_; }

ExpertCache::Copy ExpertCache::hold(std::span<const uint8_t> expert) {
  Entry& entry = entries_.at(expert.data());
  const bool ready = entry.slot >= 0;
  const double now = static_cast<double>(++holds_) / (kHalfLife * slots());
  entry.priority = now + std::log2(1 + std::exp2(entry.priority - now));
  if (!ready) {
    Slot& slot = slots_[entry.slot = victim()];
    if (slot.owner) slot.owner->slot = -1;
    const std::lock_guard lock(mutex_);
    slot = {&entry, expert, round_, false};
    queue_.push_back(entry.slot);
    asked_.notify_one();
  }
  slots_[entry.slot].held_in = round_;
  return {data_of(entry.slot), entry.slot, ready};
}

void ExpertCache::wait(int slot) {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return slots_[slot].ready; });
}

// Returns the slot with the lowest priority among those that are not held.
int ExpertCache::victim() const {
  const auto rank = [&](const Slot& slot) {
    return std::pair(slot.held_in == round_, slot.owner ? slot.owner->priority : -INFINITY);
  };
  const auto before = [&](const Slot& a, const Slot& b) { return rank(a) < rank(b); };
  return static_cast<int>(std::min_element(slots_.begin(), slots_.end(), before) - slots_.begin());
}

// An expert has the same alignment in its slot as in the file.
uint8_t* ExpertCache::data_of(int slot) const {
  return memory_ + slot * slot_bytes_ + (slots_[slot].source.data() - file_.data()) % kAlignment;
}

void ExpertCache::read(int slot) const {
  const std::span<const uint8_t> source = slots_[slot].source;
#if !defined(_WIN32)
  const size_t offset = source.data() - file_.data(), before = offset % kAlignment;
  const size_t wanted = before + source.size();
  const ssize_t got =
      pread(descriptor_, data_of(slot) - before, aligned_up(wanted), offset - before);
  if (got >= static_cast<ssize_t>(wanted)) return;
#endif
  std::memcpy(data_of(slot), source.data(), source.size());
}

void ExpertCache::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    asked_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const int slot = queue_.front();
    queue_.pop_front();
    lock.unlock();
    read(slot);
    lock.lock();
    slots_[slot].ready = true;
    arrived_.notify_all();
  }
}

}  // namespace finback
