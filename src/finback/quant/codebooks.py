"""GGUF's codebook types IQ1, IQ2 and IQ3, whose blocks hold codebook indices and signs.

No kernel reads these directly. Each weight has one of only a few values, so it is losslessly
widened to a code of 3 or 4 bits. The codebooks come from the gguf package.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finback.quant.encoding import Bytes
from finback.quant.gguf import half
from finback.quant.records import Field, Part, Records, RecordType, at

_U, _V = np.arange(32), np.arange(64)  # indices of a block's entries of 8 or 4 weights
_G, _H = np.arange(8), np.arange(16)  # indices of a block's groups of 32 or 16 weights

# The value of each widened code: a codebook's magnitudes in order, then their negatives.
_IQ1 = (-7, 1, 9, 0, -9, -1, 7, 0)  # eighths: -1, 0 or 1, plus or minus one eighth
_IQ2 = (8, 25, 43, 0, -8, -25, -43, 0)
_IQ3_XXS = tuple(sign * size for sign in (1, -1) for size in (4, 12, 20, 28, 36, 44, 52, 62))
_IQ3_S = tuple(sign * size for sign in (1, -1) for size in range(1, 16, 2))


@dataclass(frozen=True, eq=False)
class Codebook:
    name: str
    record: int  # bytes
    entries: Field
    signs: Field  # for each 8 weights: 8 bits, 7 bits plus implied parity, or 1 shared bit
    steps: Field  # sub-block scales: a stored s means 2s + 1
    factor: Field
    values: tuple[int, ...]
    gain: float

    @cached_property
    def widened(self) -> RecordType:
        """The record type to which this codebook type is losslessly converted.

        A record holds a byte for each code, 16 bytes of sub-block scales, and the fp16 factor.
        """
        bits = len(self.values).bit_length() - 1
        return RecordType(
            precision=self.name,
            record=274,
            tiles=f"lookup{bits}_k",
            codes=at(8 * np.arange(256), bits),
            steps=at(8 * (256 + (_H if bits == 3 else 2 * _G)), 8),
            factor=half(272),
            table=np.resize(np.array(self.values, np.int8), 16),
            gain=self.gain,
        )

    def widen(self, records: Bytes) -> Records:
        wide = np.empty((*records.shape[:-1], self.widened.record), np.uint8)
        magnitudes = self._magnitudes[self.entries.read(records)].view(np.uint8)
        np.bitwise_or(
            magnitudes, self._signs[self.signs.read(records)].view(np.uint8), wide[..., :256]
        )
        wide[..., 256:272] = (2 * self.steps.read(records) + 1).repeat(16 // len(self.steps), -1)
        wide[..., 272:] = self.factor.read(records).view(np.uint8)
        return Records(self.widened, wide)

    @cached_property
    def _magnitudes(self) -> NDArray[Any]:
        """The codes of each codebook entry, packed as the bytes of one integer."""
        from gguf import quants

        theirs = getattr(quants, self.name)
        theirs.init_grid()
        codes: NDArray[np.intp] = np.searchsorted(
            theirs.grid_map, theirs.grid.reshape(theirs.grid_shape)
        )
        return codes.astype(np.uint8).view(f"u{codes.shape[1]}").ravel()

    @cached_property
    def _signs(self) -> NDArray[np.uint64]:
        width = self.signs.parts[0].width
        stored = np.arange(2**width, dtype=np.uint8)
        whole = {8: stored, 7: stored | np.bitwise_count(stored) << 7, 1: stored * 255}[width]
        bits = np.unpackbits(whole[:, None], axis=1, bitorder="little")
        return (bits * np.uint8(len(self.values) // 2)).view(np.uint64).ravel()


def _sevens(first_bit: int, stride: int) -> Field:
    """Describes the four 7-bit sign fields in each group of 32 weights."""
    return at(first_bit + _U // 4 * stride + _U % 4 * 7, 7)


_IQ1_M_FACTOR = at(396, 4, *(Part(np.array([396 + 16 * i]), 4) for i in (1, 2, 3)))

# By GGML type id. Positions within a block are in bits.
CODEBOOKS = {
    16: Codebook(
        "IQ2_XXS",
        66,
        at(16 + _U // 4 * 64 + _U % 4 * 8, 8),
        _sevens(48, 64),
        at(76 + 64 * _G, 4),
        half(0),
        _IQ2,
        1 / 8,
    ),
    17: Codebook(
        "IQ2_XS",
        74,
        at(16 + 16 * _U, 9),
        at(25 + 16 * _U, 7),
        at(528 + 4 * _H, 4),
        half(0),
        _IQ2,
        1 / 8,
    ),
    18: Codebook(
        "IQ3_XXS",
        98,
        at(16 + 8 * _V, 8),
        _sevens(528, 32),
        at(556 + 32 * _G, 4),
        half(0),
        _IQ3_XXS,
        1 / 4,
    ),
    19: Codebook(
        "IQ1_S",
        50,
        at(16 + 8 * _U, 8, Part(272 + _U // 4 * 16 + _U % 4 * 3, 3)),
        at(287 + _U // 4 * 16, 1),
        at(284 + 16 * _G, 3),
        half(0),
        _IQ1,
        1 / 8,
    ),
    21: Codebook(
        "IQ3_S",
        110,
        at(16 + 8 * _V, 8, Part(528 + _V, 1)),
        at(592 + 8 * _U, 8),
        at(848 + 4 * _G, 4),
        half(0),
        _IQ3_S,
        1,
    ),
    22: Codebook(
        "IQ2_S",
        82,
        at(16 + 8 * _U, 8, Part(528 + 2 * _U, 2)),
        at(272 + 8 * _U, 8),
        at(592 + 4 * _H, 4),
        half(0),
        _IQ2,
        1 / 8,
    ),
    29: Codebook(
        "IQ1_M",
        56,
        at(8 * _U, 8, Part(256 + 4 * _U, 3)),
        at(259 + 4 * _U, 1),
        at(384 + _H // 4 * 16 + _H % 4 * 3, 3),
        _IQ1_M_FACTOR,
        _IQ1,
        1 / 8,
    ),
}
