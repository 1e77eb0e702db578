"""Memory for activations and the cache."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from finback import _core
from finback._core import BLOCK
from finback.models.graph import Value
from finback.quant.encoding import Floats
from finback.runners.memory import reserve
from finback.runners.native.fusion import Gated, Narrow, Products, Step, reads, writes


class Form(NamedTuple):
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
        """Without their padding."""
        assert self._floats is not None
        return self._floats[:, : self.form.width]


Buffers = dict[Value, Buffer]


def allocate(
    steps: Sequence[Step], kept: Collection[Value], rows: int
) -> Iterator[tuple[Buffers, Buffers]]:
    """For each step, the buffers that it reads and those that it writes.

    A buffer is used again once its value is dead, so all layers share a handful that stay in the
    CPU's caches. Those of `kept` values hold floats and outlast the pass.
    """
    # Backwards, to learn how each value will be read and where for the last time.
    needs: dict[Value, set[bool]] = {value: {False} for value in kept}
    notes: list[tuple[dict[Value, Form], set[Value]]] = []
    for step in reversed(steps):
        forms = {}
        for value in writes(step):
            as_blocks = needs.pop(value, {False})
            floats = False in as_blocks or not isinstance(step, Gated | Products)
            forms[value] = Form(value.width, floats, True in as_blocks)
        notes.append((forms, {value for value, _ in reads(step) if value not in needs}))
        for value, quantized in reads(step):
            needs.setdefault(value, set()).add(quantized)

    live: Buffers = {}
    free: defaultdict[Form, list[Buffer]] = defaultdict(list)
    for step, (forms, dying) in zip(steps, reversed(notes), strict=True):
        inputs = {value: live[value] for value, _ in reads(step)}
        outputs = {v: free[f].pop() if free[f] else Buffer(f, rows) for v, f in forms.items()}
        yield inputs, outputs
        for value in () if isinstance(step, Narrow) else dying:  # a runner may want all rows
            free[inputs[value].form].append(live.pop(value))
        live |= outputs
