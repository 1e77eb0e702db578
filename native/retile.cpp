#include "retile.h"

#include "steps.h"

namespace finback {
namespace {

constexpr int kMaxWords = 128;
using Lanes = uint32_t[kPanel];

void gather(const Records& in, int first_row, int record, Lanes* words) {
  const int rows = std::min(kPanel, in.rows - first_row), whole = in.bytes / 4;
  if (rows < kPanel) std::memset(words, 0, (whole + 1) * sizeof(Lanes));
  for (int r = 0; r < rows; ++r) {
    const uint8_t* from =
        in.data + (static_cast<size_t>(first_row + r) * in.count + record) * in.bytes;
    for (int w = 0; w < whole; ++w) std::memcpy(&words[w][r], from + 4 * w, 4);
    uint32_t rest = 0;
    for (int i = 4 * whole; i < in.bytes; ++i) rest |= uint32_t{from[i]} << i % 4 * 8;
    words[whole][r] = rest;
  }
}

template <class T>
void write(const Lanes& values, uint32_t flip, uint8_t* out) {
  T narrowed[kPanel];
  for (int r = 0; r < kPanel; ++r) narrowed[r] = static_cast<T>(values[r] ^ flip);
  std::memcpy(out, narrowed, sizeof narrowed);
}

void scatter(const Lanes* words, std::span<const BitMove> moves, uint8_t* tile) {
  for (size_t i = 0; i < moves.size();) {
    const BitMove& first = moves[i];
    Lanes values = {};
    for (; i < moves.size() && moves[i].offset == first.offset; ++i) {
      const BitMove m = moves[i];
      const int left = std::max(m.shift, 0), right = left - m.shift;
      for (int r = 0; r < kPanel; ++r) values[r] |= words[m.word][r] << left >> right & m.mask;
    }
    if (first.size == 4) write<uint32_t>(values, first.flip, tile + first.offset);
    if (first.size == 2) write<uint16_t>(values, first.flip, tile + first.offset);
    if (first.size == 1) write<uint8_t>(values, first.flip, tile + first.offset);
  }
}

}  // namespace

void retile(const Records& in, std::span<const BitMove> moves, int tile_bytes, uint8_t* out) {
  require(in.bytes > 0 && in.bytes < 4 * kMaxWords, "a record is too long");
  for (const BitMove& m : moves) {
    require((m.size == 1 || m.size == 2 || m.size == 4) && m.offset >= 0 &&
                m.offset <= tile_bytes - kPanel * m.size && m.word >= 0 && m.word <= in.bytes / 4 &&
                m.shift > -32 && m.shift < 32,
            "a move leaves its record or its tile");
  }
  alignas(64) Lanes words[kMaxWords];
  for (int row = 0; row < in.rows; row += kPanel) {
    for (int record = 0; record < in.count; ++record, out += tile_bytes) {
      gather(in, row, record, words);
      scatter(words, moves, out);
    }
  }
}

}  // namespace finback
