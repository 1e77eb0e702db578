#include "bindings/bindings.h"

NB_MODULE(_core, m) {
  using namespace finback;
  nb::set_leak_warnings(false);  // a model may well be open when the interpreter exits
  bind_data(m);
  bind_plan(m);
  bind_sampler(m);
  bind_guesser(m);
  bind_weights(m);
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("stream", [](Pool& pool, const std::string& isa, Array<const float, 2> rows) {
    const Kernels& kernels = kernels_named(isa);
    const int tasks = extent(rows, 0) / kGroupPanels;
    std::vector<float> sums(tasks);
    const nb::gil_scoped_release unlocked;
    pool.run(tasks, [&](int task, int) {
      const size_t size = rows.shape(1);
      sums[task] = kernels.stream(rows.data() + task * size, tasks * size, static_cast<int>(size));
    });
    return sums;
  });
}
