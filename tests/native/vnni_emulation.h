// AVX-VNNI's one instruction through SIMDe, for CPUs that lack it.
#pragma once

#include <simde/x86/avx512/dpbusd.h>

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
