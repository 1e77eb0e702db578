// Chooses kernels for the CPU at run time.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace finback {

// Returns the kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace finback
