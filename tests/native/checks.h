// What the C++ tests have in common.
#pragma once

#include <cmath>
#include <cstdio>

inline int checks = 0, failures = 0;

inline void near(const char* what, double got, double wanted, double tolerance) {
  ++checks;
  if (std::abs(got - wanted) <= tolerance) return;
  if (++failures <= 20) std::printf("%s: %.9g, not %.9g +- %.3g\n", what, got, wanted, tolerance);
}

inline void expect(const char* what, bool holds) { near(what, holds, 1, 0); }

inline int verdict() {
  std::printf("%d of %d checks failed\n", failures, checks);
  return failures != 0;
}
