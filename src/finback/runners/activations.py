"""Buffers of activations, which the C++ core reads and writes."""

from typing import NamedTuple

import numpy as np

from finback import _core
from finback._core import BLOCK
from finback.quant.encoding import Floats
from finback.runners.memory import reserve


class Form(NamedTuple):
    """A buffer's width, and whether it holds its rows as floats, as int8 blocks, or as both."""

    width: int
    floats: bool
    blocks: bool


class Buffer:
    def __init__(self, form: Form, rows: int) -> None:
        width = -(-form.width // BLOCK) * BLOCK
        self.form = form
        self._floats = reserve((rows, width), np.float32) if form.floats else None
        block_bytes = rows * width // BLOCK * _core.BLOCK_BYTES
        self._blocks = reserve((block_bytes,), np.uint8) if form.blocks else None
        self.activation = _core.Activation(width, self._floats, self._blocks)

    @property
    def rows(self) -> Floats:
        """The buffer's rows as floats, without their padding."""
        assert self._floats is not None
        return self._floats[:, : self.form.width]
