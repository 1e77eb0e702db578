"""Repacks GGUF blocks and rows of floats into the CPU kernels' layout.

That layout is made of tiles of 32 rows, and native/formats.h describes it. The C++ core moves the
bits.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finback import _core
from finback._core import BLOCK, PANEL
from finback.quant.encoding import Bytes
from finback.quant.records import Field, Records, RecordType, at


class _Element(NamedTuple):
    """One field of the CPU kernels' weight layout, and the bits of a GGUF record that fill it.

    A tile stores the field for each of its 32 rows, one after another.
    """

    size: int
    bits: NDArray[np.intp]  # the record's bits that it is made of, lowest first
    flip: int


def record_tiles(rows: Records) -> Bytes:
    return _retile(rows.codes, *_record_moves(rows.encoding))


def float_tiles(rows: NDArray[Any]) -> Bytes:
    """Repacks rows of floats into the CPU kernels' layout.

    The rows' length must be a whole number of blocks.
    """
    records = (
        np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), -1, BLOCK * rows.itemsize)
    )
    return _retile(records, *_float_moves(rows.itemsize))


def _retile(records: Bytes, moves: NDArray[np.int32], size: int) -> Bytes:
    tiles = np.empty((-(-len(records) // PANEL), records.shape[1], size), np.uint8)
    _core.retile(np.ascontiguousarray(records), moves, tiles)
    return tiles


@cache
def _float_moves(size: int) -> tuple[NDArray[np.int32], int]:
    return _moves(_each(at(8 * size * np.arange(BLOCK), 8 * size), size))


@cache
def _record_moves(kind: RecordType) -> tuple[NDArray[np.int32], int]:
    factors = _each(kind.factor, kind.factor.bits.size // 8) + _each(kind.minimum_factor, 2)
    if kind.steps is None:
        return _moves([*_codes(kind, 0), *factors])
    steps, minimums = _each(kind.steps, 1), _each(kind.minimum_steps, 1)
    if kind.bits == 2:
        pairs = zip(steps, minimums, strict=True)
        steps, minimums = [_Element(1, np.append(s.bits, m.bits), 0x80) for s, m in pairs], []
    groups = len(steps) * BLOCK // kind.block
    for block in range(kind.block // BLOCK):
        own = slice(block * groups, (block + 1) * groups)
        factors += [*_codes(kind, block), *steps[own], *minimums[own]]
    return _moves(factors)


def _each(field: Field | None, size: int) -> list[_Element]:
    return [_Element(size, bits, field.flip) for bits in field.bits] if field else []


def _codes(kind: RecordType, block: int) -> Iterator[_Element]:
    codes = kind.codes.bits[block * BLOCK : (block + 1) * BLOCK]
    low = max(width for width in (2, 4, 8) if width <= kind.bits)
    for plane in (codes[:, :low], codes[:, low:])[: 1 + (kind.bits > low)]:
        # [lane, place in a byte, byte, bit]
        for lane in plane.reshape(plane.shape[1], -1, 4, plane.shape[1]):
            yield _Element(4, lane.transpose(1, 0, 2).ravel(), kind.codes.flip * 0x01010101)


def _moves(elements: list[_Element]) -> tuple[NDArray[np.int32], int]:
    """Computes the shifts and masks that repack a GGUF record into the CPU kernels' layout.

    Returns them with the size in bytes of one packed tile. Bits with the same shift are moved
    together.
    """
    moves, offset = [], 0
    for size, bits, flip in elements:
        masks: defaultdict[tuple[int, int], int] = defaultdict(int)
        for target, source in enumerate(bits.tolist()):
            masks[source // 32, target - source % 32] |= 1 << target
        moves += [(offset, size, flip, word, shift, mask) for (word, shift), mask in masks.items()]
        offset += PANEL * size
    return np.array(moves, np.int64).astype(np.int32), offset
