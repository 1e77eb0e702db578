#include "pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#if defined(FINBACK_X86)
#include <immintrin.h>
#endif

namespace finback {
namespace {

// Long enough to bridge the Python between two steps, short enough that an idle engine is asleep.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

constexpr uint64_t kNextLoop = uint64_t{1} << 32;

// Spins for some microseconds, then offers the core to whoever else wants it.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
#if defined(FINBACK_X86)
    _mm_pause();
#elif defined(FINBACK_ARM) && (defined(__GNUC__) || defined(__clang__))
    __asm__ volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads), shares_(std::max(threads, 0)) {
  if (threads < 1) throw std::invalid_argument("a pool needs a thread");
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

void Pool::share(int count, const void* task, Call call) {
  const Stamp loop = (loop_.load(std::memory_order_relaxed) / kNextLoop + 1) * kNextLoop + count;
  unfinished_.store(count, std::memory_order_relaxed);
  task_ = task;
  call_ = call;
  loop_ = loop;
  if (sleeping_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(loop, 0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::work(Stamp loop, int thread) {
  for (int i = 0; i < threads_ && loop_.load(std::memory_order_relaxed) == loop; ++i) {
    const int done = drain(loop, (thread + i) % threads_, thread);
    if (done && unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) return;
  }
}

// Runs what is left of one share, and returns how many tasks that was.
int Pool::drain(Stamp loop, int owner, int thread) {
  const int count = static_cast<int>(loop % kNextLoop);
  const int first = first_of(owner, count), size = first_of(owner + 1, count) - first;
  const Stamp none = loop - count;
  std::atomic<Stamp>& share = shares_[owner].taken;
  for (int done = 0;;) {
    Stamp seen = share.load(std::memory_order_relaxed);
    // Stamps are subtracted, so serial numbers may wrap. A later loop's stamp exceeds any size.
    const int64_t taken = std::max<int64_t>(0, static_cast<int64_t>(seen - none));
    if (taken >= size) return done;
    if (share.compare_exchange_weak(seen, none + taken + 1, std::memory_order_relaxed)) {
      call_(task_, first + static_cast<int>(taken), thread);
      ++done;
    }
  }
}

void Pool::serve(int thread) {
  Stamp loop = 0;
  const auto ready = [&] { return loop_ != loop || stopping_; };
  while (!stopping_) {
    work(loop = loop_, thread);
    if (spin(ready)) continue;
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(ready)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleeping_;
      if (!ready()) wake_.wait(lock);
      --sleeping_;
      // The loop that woke this thread may be over already, but more are on their way.
      deadline = std::chrono::steady_clock::now() + kSpinTime;
    }
  }
}

}  // namespace finback
