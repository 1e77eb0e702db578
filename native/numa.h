// Keeps a thread and the weights that it reads on one NUMA node. It works only on Linux.
#pragma once

#include <cstdint>
#include <span>
#include <thread>

namespace finback {

// The weights that one thread reads, unless another steals its work.
struct Share {
  const uint8_t* data;
  size_t bytes;
  int thread;
};

// Pinning and moving are hints, which the system may refuse.
void pin(std::thread& thread, std::span<const int> cpus);
// Returns the bytes that are on that node afterwards.
size_t move_to_node(const Share& share, int node);

}  // namespace finback
