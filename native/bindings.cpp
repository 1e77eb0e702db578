// finback._core. Arrays are borrowed, never copied: whoever builds a plan keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "isa.h"
#include "plan.h"
#include "sampler.h"
#include "steps.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace finback {
namespace {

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

using Pages = nb::ndarray<nb::c_contig, nb::device::cpu>;

CacheType cache_type(nb::dlpack::dtype dtype) {
  if (dtype == nb::dtype<uint8_t>()) return CacheType::kFp8;  // NumPy has no type for it
  const bool is_float = dtype.code == nb::dtype<float>().code && dtype.lanes == 1;
  require(is_float && (dtype.bits == 16 || dtype.bits == 32), "a cache's pages have another type");
  return dtype.bits == 16 ? CacheType::kFp16 : CacheType::kFp32;
}

Cache cache_in(const Pages& pages, int heads, int kv_heads, int head_size, int rotary) {
  constexpr int kMost = 1 << 10;  // so that the sizes below cannot wrap
  require(pages.ndim() == 2 && std::max({kv_heads, head_size, rotary}) <= kMost &&
              std::min(kv_heads, head_size) > 0,
          "a cache's pages have another size");
  Cache cache{static_cast<uint8_t*>(pages.data()),
              cache_type(pages.dtype()),
              heads,
              kv_heads,
              head_size,
              round_up(head_size, kPanel),
              rotary};
  const int numbers = rotary ? round_up(key_size(cache), kPanel) : 2 * kv_heads * cache.padded_size;
  require(extent(pages, 1) == kPanel * numbers, "a cache's pages have another size");
  return cache;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw nb::value_error("this CPU lacks that instruction set");
}

void bind_data(nb::module_& m) {
  m.attr("BLOCK") = kBlock;
  m.attr("PANEL") = kPanel;
  m.attr("BLOCK_BYTES") = sizeof(Block);

  nb::enum_<Format>(m, "Format")
      .value("fp32", Format::kFp32)
      .value("fp16", Format::kFp16)
      .value("bf16", Format::kBf16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("int8_zeros", Format::kInt8Zeros)
      .value("int4_zeros", Format::kInt4Zeros)
      .value("int3", Format::kInt3)
      .value("int5", Format::kInt5)
      .value("int6", Format::kInt6)
      .value("mxfp4", Format::kMxfp4);

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Array<const uint8_t, 3> tiles, Format format, int parts) {
            require(tiles.shape(2) == tile_bytes(format) && parts > 0 &&
                        tiles.shape(1) % parts == 0 && tiles.size() > 0,
                    "these tiles have another format");
            new (self)
                Matrix{tiles.data(), format, extent(tiles, 0), extent(tiles, 1) / parts, parts};
          },
          "tiles"_a.noconvert(), "format"_a, "parts"_a);

  nb::class_<Table>(m, "Table")
      .def(
          "__init__",
          [](Table* self, Array<const uint8_t, 2> rows, Format format) {
            const int block_bytes = static_cast<int>(tile_bytes(format) / kPanel);
            require(format <= Format::kInt8 && extent(rows, 1) % block_bytes == 0,
                    "these rows have another format");
            new (self) Table{rows.data(), format, extent(rows, 0), extent(rows, 1) / block_bytes};
          },
          "rows"_a.noconvert(), "format"_a);

  nb::class_<Activation>(m, "Activation")
      .def(
          "__init__",
          [](Activation* self, int width, std::optional<Array<float, 2>> values,
             std::optional<Array<uint8_t, 1>> blocks) {
            require(width > 0 && width % kBlock == 0 && (!values || extent(*values, 1) == width),
                    "an activation's width must be whole blocks");
            size_t room = values ? values->shape(0) : INT32_MAX;
            if (blocks) room = std::min(room, blocks->size() / (width / kBlock * sizeof(Block)));
            new (self) Activation{values ? values->data() : nullptr,
                                  blocks ? reinterpret_cast<Block*>(blocks->data()) : nullptr,
                                  width, static_cast<int>(room)};
          },
          "width"_a, "values"_a.noconvert().none(), "blocks"_a.noconvert().none())
      .def(
          "rotated",
          [](Activation self, Vector factors) {
            require(extent(factors, 0) == self.width, "the factors do not fit their activation");
            self.factors = factors.data();
            return self;
          },
          "factors"_a.noconvert());

  nb::class_<SplitNorm>(m, "SplitNorm")
      .def(
          "__init__",
          [](SplitNorm* self, Vector weight, int size, float epsilon, Activation out,
             Activation lengths) {
            new (self) SplitNorm{span(weight), size, epsilon, out, lengths};
          },
          "weight"_a.noconvert(), "size"_a, "epsilon"_a, "out"_a, "lengths"_a);

  nb::class_<Projection>(m, "Projection")
      .def(
          "__init__",
          [](Projection* self, Matrix weight, std::optional<Vector> bias,
             std::optional<Activation> residual, Activation out, std::optional<SplitNorm> begins) {
            require((!bias || extent(*bias, 0) == out.width) &&
                        (!residual || (residual->values && residual->width == out.width &&
                                       residual->room >= out.room)),
                    "a bias or residual does not fit its output");
            new (self) Projection{weight, bias ? bias->data() : nullptr,
                                  residual ? residual->values : nullptr, out, begins};
          },
          "weight"_a, "bias"_a.noconvert().none(), "residual"_a.none(), "out"_a, "begins"_a.none());
}

void bind_plan(nb::module_& m) {
  nb::class_<Pool>(m, "Pool")
      .def(nb::init<int>(), "threads"_a)
      .def_prop_ro("sleeping", &Pool::sleeping);

  nb::class_<Plan>(m, "Plan")
      .def(
          "__init__",
          [](Plan* self, Pool& pool, const std::string& isa, int max_rows) {
            new (self) Plan(pool, kernels_named(isa), max_rows);
          },
          nb::keep_alive<1, 2>())
      .def("embed", &Plan::embed)
      .def("angles", [](Plan& self, Vector frequencies, float gain,
                        Activation out) { self.angles(span(frequencies), gain, out); })
      .def("norm", [](Plan& self, Activation x, Vector weight, int groups, float epsilon,
                      Activation out) { self.norm(x, span(weight), groups, epsilon, out); })
      .def("add", &Plan::add)
      .def("swiglu", &Plan::swiglu)
      .def("concat", &Plan::concat)
      .def("matmul", &Plan::matmul, "x"_a, "ends"_a.none(), "projections"_a, "gate"_a.none())
      .def("attention",
           [](Plan& self, Pages pages, int heads, int kv_heads, int head_size, Activation q,
              Activation k, Activation v, Activation angles, float scale, Activation out) {
             const Cache cache = cache_in(pages, heads, kv_heads, head_size, 0);
             self.attention(cache, extent(pages, 0), q, k, v, angles, scale, out);
           })
      .def("latent_attention",
           [](Plan& self, Pages pages, int heads, int query_size, int rotary, bool interleaved,
              Activation q, Activation absorbed, Activation latent, Vector norm, float epsilon,
              Activation angles, float scale, Activation out) {
             require(heads > 0 && rotary > 0, "latent attention needs heads and a rotary part");
             int groups = ceil_div(heads, kPanel);
             while (heads % groups) ++groups;
             const Cache cache = cache_in(pages, heads, groups, extent(norm, 0), rotary);
             const Latents in{q, absorbed, latent, query_size, norm.data(), epsilon, interleaved};
             self.latent_attention(cache, extent(pages, 0), in, angles, scale, out);
           })
      .def("per_head", &Plan::per_head)
      .def("experts",
           [](Plan& self, Activation x, Activation scores, Vector bias, int groups, int kept_groups,
              int chosen, float gain, bool normalize,
              const std::vector<std::tuple<Matrix, Matrix, Matrix>>& matrices, Activation residual,
              Activation out) {
             std::vector<Expert> experts;
             for (const auto& [gate, up, down] : matrices) experts.push_back({gate, up, down});
             const Routing routing{span(bias), groups, kept_groups, chosen, gain, normalize};
             self.experts(x, scores, routing, std::move(experts), residual, out);
           })
      .def("select_rows", &Plan::select_rows)
      .def("run", [](Plan& self, Ints tokens, Ints positions, Ints row_starts, Ints pages,
                     Ints page_starts, Ints wanted) {
        const nb::gil_scoped_release unlocked;
        self.run({span(tokens), span(positions), span(row_starts), span(pages), span(page_starts),
                  span(wanted)});
      });
}

void bind_sampler(nb::module_& m) {
  m.attr("NOT_FINITE") = kNotFinite;
  m.attr("NOTHING_ALLOWED") = kNothingAllowed;

  nb::class_<Settings>(m, "Settings")
      .def(nb::init<float, float, float, int, float, float, float,
                    std::vector<std::pair<int32_t, float>>, uint64_t, int, bool>(),
           "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "repetition_penalty"_a,
           "presence_penalty"_a, "frequency_penalty"_a, "bias"_a, "seed"_a, "logprobs"_a,
           "logprobs_after_penalties"_a);

  using InputTuple = std::tuple<const Settings*, int, Ints, int, Ints, Ints>;
  using Pair = std::pair<int32_t, float>;
  nb::class_<Sampler>(m, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, Pool& pool, const std::string& isa, Activation logits, int vocabulary,
             std::optional<std::pair<Table, Activation>> finer) {
            std::optional<Refinement> refinement;
            if (finer) refinement = {finer->first, finer->second};
            new (self) Sampler(pool, kernels_named(isa), logits, vocabulary, refinement);
          },
          "pool"_a, "isa"_a, "logits"_a, "vocabulary"_a, "refinement"_a.none(),
          nb::keep_alive<1, 2>())
      .def("sample", [](Sampler& self, const std::vector<InputTuple>& rows) {
        const nb::gil_scoped_release unlocked;
        std::vector<SamplerInput> inputs;
        for (const auto& [settings, position, history, prompt_length, banned, mask] : rows) {
          require(settings, "a row has no settings");
          inputs.push_back(
              {settings, position, span(history), prompt_length, span(banned), span(mask)});
        }
        std::vector<std::tuple<int32_t, float, std::vector<Pair>>> results;
        for (const Choice& choice : self.sample(inputs)) {
          std::vector<Pair> best;
          for (const Scored& top : choice.best) best.emplace_back(top.token, top.score);
          results.emplace_back(choice.picked.token, choice.picked.score, std::move(best));
        }
        return results;
      });
}

void search_scales(const std::string& isa, Array<const float, 2> weights, Vector importance,
                   int bits, bool symmetric, Array<uint8_t, 2> codes, Array<float, 2> scales,
                   Array<uint8_t, 2> zeros) {
  const size_t blocks = scales.shape(1), block = blocks ? weights.shape(1) / blocks : 0;
  require(bits >= 2 && bits <= 8 && block > 0 && block % 16 == 0 &&
              scales.size() * block == weights.size() && importance.size() == blocks * block &&
              codes.size() == weights.size() && zeros.size() == scales.size(),
          "blocks are multiples of 16 weights, at 2 to 8 bits");
  const Kernels& kernels = kernels_named(isa);
  const Grid grid{bits, static_cast<int>(block), symmetric};
  const nb::gil_scoped_release unlocked;
  for (size_t i = 0; i < scales.size(); ++i) {
    kernels.search_scale(weights.data() + i * block, importance.data() + i % blocks * block, grid,
                         codes.data() + i * block, scales.data() + i, zeros.data() + i);
  }
}

void hadamard(const std::string& isa, Array<float, 2> rows, Vector factors) {
  const size_t width = factors.size();
  require(rows.shape(1) == width && width % kBlock == 0, "the factors do not fit their rows");
  const Kernels& kernels = kernels_named(isa);
  const nb::gil_scoped_release unlocked;
  for (size_t i = 0; i < rows.size(); i += kBlock) {
    kernels.hadamard(rows.data() + i, factors.data() + i % width, rows.data() + i);
  }
}

}  // namespace
}  // namespace finback

NB_MODULE(_core, m) {
  using namespace finback;
  nb::set_leak_warnings(false);  // a model may well be open when the interpreter exits
  bind_data(m);
  bind_plan(m);
  bind_sampler(m);
  m.def("search_scales", search_scales);
  m.def("hadamard", hadamard, "isa"_a, "rows"_a.noconvert(), "factors"_a);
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
