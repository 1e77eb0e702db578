#include "pool.h"

#include <algorithm>
#include <chrono>

#if defined(FINBACK_X86)
#include <immintrin.h>
#endif

namespace finback {
namespace {

// Long enough to bridge the Python between two steps, short enough that an idle engine is asleep.
constexpr auto kPatience = std::chrono::milliseconds(2);

// Spins for some microseconds, then offers the core to whoever else wants it.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
#if defined(FINBACK_X86)
    _mm_pause();
#elif defined(FINBACK_ARM) && defined(__GNUC__)
    __asm__ volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::share(int count) {
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  if (sleeping_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// Claims shrink as the loop nears its end: long runs of memory first, an even finish last.
void Pool::work(int thread) {
  for (int left = unclaimed_; left > 0;) {
    const int take = std::max(1, left / (2 * threads_));
    if (!unclaimed_.compare_exchange_weak(left, left - take)) continue;
    call_(task_, count_ - left, count_ - left + take, thread);
    unfinished_.fetch_sub(take, std::memory_order_release);
    left = unclaimed_;
  }
}

void Pool::serve(int thread) {
  const auto ready = [&] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    work(thread);
    if (spin(ready)) continue;
    auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!spin(ready)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleeping_;
      if (!ready()) wake_.wait(lock);
      --sleeping_;
      // The loop that woke this thread may be over already, but more are on their way.
      deadline = std::chrono::steady_clock::now() + kPatience;
    }
  }
}

}  // namespace finback
