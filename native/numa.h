// Keeping a thread and the weights that it reads on one NUMA node. Only Linux has this.
#pragma once

#include <cstdint>
#include <span>
#include <thread>

namespace finback {

// Weights that one thread reads, unless another has time to spare.
struct Share {
  const uint8_t* data;
  size_t bytes;
  int thread;
};

// Both are hints, which a system may refuse.
void pin(std::thread& thread, std::span<const int> cpus);
// Returns the bytes that are on that node afterwards.
size_t move_to_node(const Share& share, int node);

}  // namespace finback
