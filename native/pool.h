// A thread pool for loops that last microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace finback {

// A work-stealing pool. Each thread first works through its own share of a loop, which keeps its
// reads sequential and its atomics off the others' cache lines, and then steals from the other
// shares.
//
// A loop ends when its tasks are done, not when every thread has arrived. So a thread that is
// asleep, slow or without a core delays only the one task that it has taken.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }
  std::thread& worker(int thread) { return workers_.at(thread - 1); }
  int sleeping() const { return sleeping_; }

  // Returns the first task of a thread's share, in a loop of `count` tasks.
  int first_of(int thread, int count) const {
    return static_cast<int>((int64_t{count} * thread + threads_ - 1) / threads_);
  }

  // Calls task(index, thread) for each index below `count`. One caller at a time; it is thread 0.
  template <class Task>
  void run(int count, const Task& task) {
    if (dry_run) return dry_run(count, task);
    if (count <= 1 || threads_ == 1) {
      for (int i = 0; i < count; ++i) task(i, 0);
      return;
    }
    share(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

  // For tests: if set, it runs each loop instead of the threads, to count what each would be given.
  std::function<void(int count, std::function<void(int, int)> task)> dry_run;

 private:
  using Call = void (*)(const void* task, int index, int thread);
  // A loop's serial number in the high half, and a number of its tasks in the low one.
  using Stamp = uint64_t;
  struct alignas(64) Share {
    std::atomic<Stamp> taken{0};  // a stamp from an earlier loop means 0, so it needs no reset
  };

  void share(int count, const void* task, Call call);
  void work(Stamp loop, int thread);
  int drain(Stamp loop, int owner, int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleeping_{0};
  std::atomic<bool> stopping_{false};

  // A thread reads the task only after claiming part of its loop, when it cannot change.
  alignas(64) std::atomic<Stamp> loop_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace finback
