"""The hidden states that pass from a model to its draft head, and between the head's passes."""

from collections.abc import Sequence

import numpy as np

from finback.quant.encoding import Floats
from finback.runners.base import NO_INTS, Ints, States
from finback.runners.memory import reserve


class OutputStates:
    """The hidden states of a runner's last pass: of every row, or of the rows with logits."""

    def __init__(self, values: Floats, *, every_row: bool) -> None:
        self.values, self._every_row = values, every_row
        self.logit_rows = NO_INTS

    def of_rows(self, rows: Ints) -> Floats:
        return self.values[rows if self._every_row else self.logit_rows.searchsorted(rows)]


class HeadStates:
    """Fills a draft head's inputs before a forward pass, and keeps its output states afterwards."""

    def __init__(self, model: OutputStates, own: OutputStates, inputs: Sequence[Floats]) -> None:
        self._model, self._own, self._inputs = model, own, inputs
        self._slots = reserve(own.values.shape, np.float32)

    def gather(self, states: States) -> None:
        rows, width = states.rows, self._model.values.shape[1]
        given = np.zeros((len(rows), width + self._slots.shape[1]), np.float32)
        is_own = rows < 0
        given[~is_own, :width] = self._model.of_rows(rows[~is_own])
        given[is_own, width:] = self._slots[~rows[is_own]]
        start = 0
        for target in self._inputs:
            target[: len(rows)] = given[:, start : (start := start + target.shape[1])]

    def keep(self, states: States) -> None:
        count = len(self._own.logit_rows)
        self._slots[states.first_slot : states.first_slot + count] = self._own.values[:count]
