// The experts that are in memory, of a model whose experts do not all fit.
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
// guess what to evict. This reads exactly the chosen experts, several at once and while the pool
// computes with the others. It keeps those that were chosen most often of late.
//
// An expert is known by its bytes in the mapped file. One thread at a time calls all but `wait`.
class ExpertCache {
 public:
  static constexpr size_t kAlignment = 4096;  // of an unbuffered read

  // `descriptor` is the file, opened for unbuffered reads. Where that is not possible it is -1, and
  // experts are copied from the mapping.
  ExpertCache(std::span<const uint8_t> file, int descriptor, std::span<uint8_t> memory,
              std::span<const std::span<const uint8_t>> experts);
  ~ExpertCache();

  int slots() const { return static_cast<int>(slots_.size()); }

  struct Copy {
    const uint8_t* data;
    int slot;
    bool ready;  // or else it is being read
  };
  // Releases all that `hold` gave. Each must have been waited for.
  void release();
  // Up to `slots()` experts can be held at once.
  Copy hold(std::span<const uint8_t> expert);
  void wait(int slot);

 private:
  struct Entry {
    int slot = -1;
    // log2 of the sum over its uses of 2^time, with time in half-lives. As all entries fade alike,
    // their order stays right with no updates.
    double worth = -INFINITY;
  };
  struct Slot {
    Entry* owner = nullptr;
    std::span<const uint8_t> source;
    uint64_t held_in = 0;  // the round of `hold`s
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
