"""Stepped int4: an integer scale and offset per 32 columns, under one fp16 factor per 256.

A weight is factor * (code * step + base). The bracket fits in a byte, so a matmul can sum 256
columns in integers. Blocks need not be centred on zero, so this loses less quality than plain int4
although it takes fewer bits. native/formats.h has the layout.
"""

from dataclasses import dataclass

import numpy as np

from finback import machine
from finback.quant.encoding import USUAL_BLOCK, Bytes, Floats, Quantize
from finback.quant.integer import Blocks, Integer

SUPERBLOCK = 256  # columns


@dataclass(frozen=True)
class SteppedBlocks(Blocks):
    steps: Bytes  # [row, block]: the nibbles of its step and its base
    factors: Floats  # [row, superblock]


@dataclass(frozen=True)
class Stepped(Integer):
    """The stepped int4 encoding, for matrices whose rows are a multiple of 256 columns."""

    @property
    def precision(self) -> str:  # type: ignore[override]
        return "int4_steps"

    @property
    def scale_bits(self) -> int:
        return 8 + 16 * USUAL_BLOCK // SUPERBLOCK

    def encode(self, weights: Floats, quantize: Quantize) -> SteppedBlocks:
        from finback import _core

        rows, columns = weights.shape
        codes = np.empty((rows, columns // USUAL_BLOCK, USUAL_BLOCK), np.uint8)
        nibbles = np.empty(codes.shape[:2], np.uint8)
        factors = np.empty((rows, columns // SUPERBLOCK), np.float32)
        _core.search_steps(machine.instruction_set(), weights, codes, nibbles, factors)
        steps = (nibbles & 15).astype(np.float32) + 1
        bases = 4 * ((nibbles.view(np.int8) >> 4) + 2) - 8 * steps
        scales = steps * factors.repeat(SUPERBLOCK // USUAL_BLOCK, 1)
        return SteppedBlocks(self, codes, scales, -bases / steps, columns, nibbles, factors)


STEPPED = Stepped(4)
