// A thread pool for loops that last microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace finback {

// A loop ends when its tasks are done, not when every thread has shown up. So a thread that is
// asleep, slow or without a core holds up nothing but the tasks that it has taken.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }
  int sleeping() const { return sleeping_; }

  // Calls task(index, thread) for each index below `count`. One caller at a time; it is thread 0.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || threads_ == 1) {
      for (int i = 0; i < count; ++i) task(i, 0);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int begin, int end, int thread) {
      for (int i = begin; i < end; ++i) (*static_cast<const Task*>(erased))(i, thread);
    };
    share(count);
  }

 private:
  void share(int count);
  void work(int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleeping_{0};
  std::atomic<bool> stopping_{false};

  // A thread reads the loop only after claiming part of it, when it cannot change.
  alignas(64) std::atomic<int> unclaimed_{0};
  int count_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void* task, int begin, int end, int thread) = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace finback
