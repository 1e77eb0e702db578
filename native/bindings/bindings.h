// Helpers for the Python module finback._core. Arrays are borrowed, never copied: whoever builds a
// plan keeps them alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "isa.h"
#include "steps.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace finback {

template <class T, int Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Ints = Array<const int32_t, 1>;
using Vector = Array<const float, 1>;

template <class T>
std::span<T> span(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

int extent(const auto& array, int axis) {
  require(array.shape(axis) <= INT32_MAX - kPanel, "an array is too long");
  return static_cast<int>(array.shape(axis));
}

using PatternTuple = std::pair<int, int>;

inline AccessPattern pattern_of(PatternTuple given) {
  const AccessPattern pattern{given.first, given.second};
  require(is_valid(pattern), "an access pattern has 1 to 4 streams, and looks up to 16 KB ahead");
  return pattern;
}

inline const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw nb::value_error("this CPU lacks that instruction set");
}

void bind_data(nb::module_& m);
void bind_plan(nb::module_& m);
void bind_sampler(nb::module_& m);
void bind_drafting(nb::module_& m);
void bind_weights(nb::module_& m);

}  // namespace finback
