// The vector layer. Each header beside this one gives the same names for one instruction set:
//
//   Floats, kLanes            a vector of floats
//   kRegisters                how many of them the CPU holds
//   splat, load, store        loads widen fp16 and bf16; stores narrow to fp16 and int8
//   add, sub, mul, div, fma, min, max, nearest, pow2
//   sum, largest              across the lanes
//   Codes, unpack4, unpack8   32 columns of kLanes rows of a tile, held in registers
//   dot4, dot8                their exact products with 32 int8 activations, a row to a lane
//   kCentredBytes             whether unpack8 takes 128 off the codes; unpack4 never centres
//
// min and max return their second argument if it is NaN, so that clamping hides no fault.
// All is in an unnamed namespace: the linker must never swap one set's code for another's.
#pragma once

#include <cstring>

#include "formats.h"

#if defined(__GNUC__)
#define FINBACK_INLINE inline __attribute__((always_inline))
#define FINBACK_UNROLL _Pragma("GCC unroll 16")
#define FINBACK_PREFETCH(address) __builtin_prefetch(address)
#else
#include <intrin.h>
#define FINBACK_INLINE __forceinline
#define FINBACK_UNROLL
#if defined(_M_ARM64)
#define FINBACK_PREFETCH(address) __prefetch(address)
#else
#define FINBACK_PREFETCH(address) _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0)
#endif
#endif

namespace finback {
namespace {

constexpr int kChunks = kBlock / 4;      // groups of four columns in a block
constexpr int kChunkBytes = kPanel * 4;  // from one such group of a tile to the next

template <class T>
FINBACK_INLINE T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace
}  // namespace finback
