#include "bindings/bindings.h"

NB_MODULE(_core, m) {
  using namespace finback;
  nb::set_leak_warnings(false);  // a model may well be open when the interpreter exits
  bind_data(m);
  bind_plan(m);
  bind_sampler(m);
  bind_drafting(m);
  bind_weights(m);
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("stream", [](Pool& pool, const std::string& isa, Array<const float, 2> rows,
                     PatternTuple given) {
    const Kernels& kernels = kernels_named(isa);
    const AccessPattern pattern = pattern_of(given);
    const int count = extent(rows, 0), size = extent(rows, 1), tasks = panel_groups(count, pattern);
    std::vector<float> sums(tasks);
    const nb::gil_scoped_release unlocked;
    pool.run(tasks, [&](int task, int) {
      sums[task] = kernels.stream(rows.data(), panel_group(0, count, task, pattern), size);
    });
    return sums;
  });
}
