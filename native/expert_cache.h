// An in-memory cache of MoE experts, for a model whose experts do not all fit.
#pragma once

#include <cmath>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

namespace finback {

// Page faults would read one piece at a time, along with its neighbours, and leave the system to
// guess what to evict. This cache reads exactly the chosen experts, several at once, while the pool
// computes with the others. It keeps the experts that were chosen most often recently.
//
// An expert is identified by its bytes in the mapped file. Only `wait` is thread-safe.
class ExpertCache {
 public:
  static constexpr size_t kAlignment = 4096;  // what unbuffered reads require

  // `descriptor` is the file, opened for unbuffered reads. Where that is not possible it is -1, and
  // experts are copied from the mapping.
  ExpertCache(std::span<const uint8_t> file, int descriptor, std::span<uint8_t> memory,
              std::span<const std::span<const uint8_t>> experts);
  ~ExpertCache();

  int slots() const { return static_cast<int>(slots_.size()); }

  struct Copy {
    const uint8_t* data;
    int slot;
    bool ready;  // false while it is being read
  };
  // Releases every expert that `hold` returned. Each must have been waited for.
  void release();
  // Up to `slots()` experts can be held at once.
  Copy hold(std::span<const uint8_t> expert);
  void wait(int slot);

 private:
  struct Entry {
    int slot = -1;
    // log2 of the sum over its uses of 2^time, with time in half-lives. All entries decay at the
    // same rate, so their order stays right without updates.
    double priority = -INFINITY;
  };
  struct Slot {
    Entry* owner = nullptr;
    std::span<const uint8_t> source;
    uint64_t held_in = 0;  // the last round in which it was held
    bool ready = true;     // under the mutex
  };

  int victim() const;
  uint8_t* data_of(int slot) const;
  void read(int slot) const;
  void serve();
  void stop();

  const std::span<const uint8_t> file_;
  const int descriptor_;
  uint8_t* const memory_;
  size_t slot_bytes_ = 0;
  std::unordered_map<const uint8_t*, Entry> entries_;
  std::vector<Slot> slots_;
  uint64_t round_ = 1, holds_ = 0;

  std::mutex mutex_;
  std::condition_variable asked_, arrived_;
  std::deque<int> queue_;
  bool stopping_ = false;
  std::vector<std::thread> readers_;
};

}  // namespace finback
