// Python bindings for quantising and repacking weights.
#include "bindings/bindings.h"
#include "retile.h"

namespace finback {
namespace {

void search_scales(const std::string& isa, Array<const float, 2> weights, Vector importance,
                   int bits, bool symmetric, float bend, Array<uint8_t, 2> codes,
                   Array<float, 2> scales, Array<uint8_t, 2> zeros) {
  const size_t blocks = scales.shape(1), block = blocks ? weights.shape(1) / blocks : 0;
  require(bits >= 2 && bits <= 8 && block > 0 && block % 16 == 0 &&
              scales.size() * block == weights.size() && importance.size() == blocks * block &&
              codes.size() == weights.size() && zeros.size() == scales.size(),
          "blocks are multiples of 16 weights, at 2 to 8 bits");
  const Kernels& kernels = kernels_named(isa);
  const Grid grid{bits, static_cast<int>(block), symmetric, bend};
  const nb::gil_scoped_release unlocked;
  for (size_t i = 0; i < scales.size(); ++i) {
    kernels.search_scale(weights.data() + i * block, importance.data() + i % blocks * block, grid,
                         codes.data() + i * block, scales.data() + i, zeros.data() + i);
  }
}

void search_steps(const std::string& isa, Array<const float, 2> weights, Array<uint8_t, 3> codes,
                  Array<uint8_t, 2> steps, Array<float, 2> factors) {
  constexpr size_t kColumns = kSuperblock * kBlock, kAtOnce = 8;  // 8 superblocks fit in L1
  const size_t count = factors.size();
  require(weights.size() == count * kColumns && codes.size() == weights.size() &&
              steps.size() == count * kSuperblock,
          "stepped weights are whole superblocks");
  const Kernels& kernels = kernels_named(isa);
  const nb::gil_scoped_release unlocked;
  for (size_t i = 0; i < count; i += kAtOnce) {
    kernels.search_steps(
        weights.data() + i * kColumns, static_cast<int>(std::min(kAtOnce, count - i)),
        codes.data() + i * kColumns, steps.data() + i * kSuperblock, factors.data() + i);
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

void retile_rows(Array<const uint8_t, 3> records, Array<const int32_t, 2> moves,
                 Array<uint8_t, 3> tiles) {
  const Records in{records.data(), extent(records, 0), extent(records, 1), extent(records, 2)};
  require(extent(tiles, 0) == ceil_div(in.rows, kPanel) && extent(tiles, 1) == in.count &&
              moves.shape(1) * sizeof(int32_t) == sizeof(BitMove),
          "the tiles do not fit their records");
  const nb::gil_scoped_release unlocked;
  retile(in, {reinterpret_cast<const BitMove*>(moves.data()), moves.shape(0)}, extent(tiles, 2),
         tiles.data());
}

}  // namespace

void bind_weights(nb::module_& m) {
  m.def("search_scales", search_scales);
  m.def("search_steps", search_steps);
  m.def("retile", retile_rows, "records"_a, "moves"_a, "tiles"_a.noconvert());
  m.def("hadamard", hadamard, "isa"_a, "rows"_a.noconvert(), "factors"_a);
}

}  // namespace finback
