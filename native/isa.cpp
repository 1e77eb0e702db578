#include "isa.h"

#if defined(FINBACK_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(FINBACK_X86)
#include <cpuid.h>
#elif defined(FINBACK_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(FINBACK_ARM) && defined(_WIN32)
#include <windows.h>
#elif defined(FINBACK_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace finback {
namespace isa {
extern const Kernels avx512, avxvnni, avx2, i8mm, neon, portable;
}

namespace {

#if defined(FINBACK_X86)
struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

Leaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  Leaf result{};
#if defined(_MSC_VER)
  __cpuidex(reinterpret_cast<int*>(&result), leaf, subleaf);
#else
  __cpuid_count(leaf, subleaf, result.eax, result.ebx, result.ecx, result.edx);
#endif
  return result;
}

// Returns which registers the operating system saves. That the CPU has them is not enough.
unsigned saved_state() {
#if defined(_MSC_VER) && !defined(__clang__)
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

bool has_avx2() {
  constexpr unsigned kFma = 1 << 12, kXsave = 1 << 27, kF16c = 1 << 29, kAvx2 = 1 << 5;
  return cpuid(0).eax >= 7 && has(cpuid(1).ecx, kFma | kXsave | kF16c) &&
         has(cpuid(7).ebx, kAvx2) && has(saved_state(), 0x06);
}

bool has_avx512() {
#if defined(FINBACK_EMULATE_X86)
  return true;
#else
  constexpr unsigned kF = 1 << 16, kDq = 1 << 17, kBw = 1 << 30, kVl = 1u << 31, kVnni = 1 << 11;
  return has_avx2() && has(cpuid(7).ebx, kF | kDq | kBw | kVl) && has(cpuid(7).ecx, kVnni) &&
         has(saved_state(), 0xe6);
#endif
}

[[maybe_unused]] bool has_avxvnni() {
#if defined(FINBACK_EMULATE_X86)
  return true;
#else
  return has_avx2() && cpuid(7).eax >= 1 && has(cpuid(7, 1).eax, 1 << 4);
#endif
}
#elif defined(FINBACK_ARM)
[[maybe_unused]] bool has_i8mm() {
#if defined(__linux__)
  return getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(66);  // PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
#elif defined(__APPLE__)
  int found = 0;
  size_t size = sizeof found;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &found, &size, nullptr, 0) == 0 && found;
#else
  return false;
#endif
}

bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & 1 << 20;  // HWCAP_ASIMDDP, which old headers lack
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(FINBACK_X86)
  if (has_avx512()) found.push_back(&isa::avx512);
#if defined(FINBACK_AVXVNNI)
  if (has_avxvnni()) found.push_back(&isa::avxvnni);
#endif
  if (has_avx2()) found.push_back(&isa::avx2);
#elif defined(FINBACK_ARM)
#if defined(FINBACK_I8MM)
  if (has_dot_product() && has_i8mm()) found.push_back(&isa::i8mm);
#endif
  if (has_dot_product()) found.push_back(&isa::neon);
#endif
  found.push_back(&isa::portable);
  return found;
}

}  // namespace finback
