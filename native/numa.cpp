#include "numa.h"

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <vector>
#endif

namespace finback {

#if defined(__linux__) && !defined(__ANDROID__)
void pin(std::thread& thread, std::span<const int> cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) {
    if (cpu >= 0 && cpu < CPU_SETSIZE) CPU_SET(cpu, &set);
  }
  pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);
}

size_t move_to_node(const Share& share, int node) {
  constexpr int kOwnPagesOnly = 2;  // MPOL_MF_MOVE: those that another process maps stay
  const size_t size = sysconf(_SC_PAGESIZE);
  std::vector<const void*> pages;
  for (size_t offset = 0; offset < share.bytes; offset += size) {
    // Only a page that has been read is mapped, and so can move.
    static_cast<void>(*static_cast<const volatile uint8_t*>(share.data + offset));
    pages.push_back(share.data + offset);
  }
  std::vector<int> nodes(pages.size(), node), found(pages.size(), -1);
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes.data(), found.data(), kOwnPagesOnly);
  return std::min(share.bytes, std::count(found.begin(), found.end(), node) * size);
}
#else
void pin(std::thread&, std::span<const int>) {}
size_t move_to_node(const Share&, int) { return 0; }
#endif

}  // namespace finback
