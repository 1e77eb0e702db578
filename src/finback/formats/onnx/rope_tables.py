"""Recovers RoPE's frequencies from the cosine and sine tables of an ONNX graph.

LongRoPE has one pair of tables for short sequences and one for long ones. Either an If node picks a
pair, or the pairs are concatenated and a long sequence's positions are offset into the second.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finback.formats.base import slabs
from finback.formats.onnx.graph_file import Tensor, attributes
from finback.formats.onnx.operators import float_encoding
from finback.formats.onnx.prober import Prober
from finback.formats.onnx.walker import ANY, Walker, require

_STEPS = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}  # machine epsilon
_THETA = 1e4  # any base works, since LongRoPE has a factor for each frequency


class _Pair(NamedTuple):
    cos: Tensor
    sin: Tensor
    rows: range


@dataclass(frozen=True, eq=False)
class RopeTables:
    short: _Pair | None  # LongRoPE's tables for short sequences
    long: _Pair

    @property
    def context(self) -> int:
        return len(self.long.rows)

    @property
    def rotary_dim(self) -> int:
        return 2 * self.long.cos.shape[1]

    def config(self) -> dict[str, Any]:
        """Returns the config fields that reproduce these tables, after checking every entry."""
        long, gain = _fit(self.long)
        if self.short is None:
            rope = {"rope_type": "explicit", "frequencies": long.tolist()}
            return {"rope_parameters": rope | {"attention_factor": gain}}
        short, short_gain = _fit(self.short)
        is_longrope = short_gain == gain and min(*short, *long) > 0
        require(is_longrope, "the two pairs of RoPE tables are not LongRoPE's")
        plain = _THETA ** -(np.arange(len(long)) / len(long))
        factors = {"short_factor": (plain / short).tolist(), "long_factor": (plain / long).tolist()}
        return {
            "rope_parameters": {"rope_type": "longrope", "attention_factor": gain, **factors},
            "rope_theta": _THETA,
            "original_max_position_embeddings": len(self.short.rows),
        }


class TableReader:
    """Reads each layer's RoPE tables, returning one object for layers that share them."""

    def __init__(self, walker: Walker, prober: Prober) -> None:
        self._walker, self._prober = walker, prober
        self._found: dict[tuple[str, str, str], RopeTables] = {}

    def read(self, cos: str, sin: str, positions: str = "") -> RopeTables:
        """Reads RoPE's cosine and sine tables from the graph values with the given names.

        `positions` names the position ids. It is empty if the attention node computes them.
        """
        if (key := (cos, sin, positions)) not in self._found:
            is_picked = self._walker.kind(cos) == "If"
            tables = self._picked(cos, sin) if is_picked else self._stored(cos, sin, positions)
            if positions:
                self._prober.check_positions(positions, tables.context, tables.long.rows.start)
            self._found[key] = tables
        return self._found[key]

    def _stored(self, cos: str, sin: str, positions: str) -> RopeTables:
        whole = _pair(self._walker.tensor(cos), self._walker.tensor(sin))
        if not (shift := positions and self._prober.shift(positions, len(whole.rows))):
            return RopeTables(None, whole)
        require(1 < shift < len(whole.rows) - 1, f"{positions} is not the positions")
        short, long = whole.rows[:shift], whole.rows[shift:]
        return RopeTables(whole._replace(rows=short), whole._replace(rows=long))

    def _picked(self, cos: str, sin: str) -> RopeTables:
        walker = self._walker
        [is_long], form, outputs = walker.take(cos, "If", 1, then_branch=ANY, else_branch=ANY)
        require(outputs[1] == sin, "the RoPE tables are picked apart")

        def constants(branch: Any) -> _Pair:
            require(
                all(n.op_type == "Constant" for n in branch.node), "the RoPE tables are computed"
            )
            values = {node.output[0]: attributes(node)["value"] for node in branch.node}
            values |= {tensor.name: tensor for tensor in branch.initializer}
            return _pair(*(Tensor(values[o.name], walker.file.path.parent) for o in branch.output))

        short, long = constants(form["else_branch"]), constants(form["then_branch"])
        require(short.cos.shape[1] == long.cos.shape[1], "the RoPE tables are odd")
        self._prober.check_longer(is_long, len(short.rows), len(long.rows))
        return RopeTables(short, long)


def _pair(cos: Tensor, sin: Tensor) -> _Pair:
    require(float_encoding(cos) == float_encoding(sin), "the RoPE tables have two types")
    is_table = cos.shape == sin.shape and len(cos.shape) == 2 and cos.shape[0] > 1
    require(is_table, "the RoPE tables are odd")
    return _Pair(cos, sin, range(cos.shape[0]))


def _fit(pair: _Pair) -> tuple[NDArray[np.float32], float]:
    """Returns the frequencies and the gain that generate a pair of tables."""
    rows = slice(pair.rows.start, pair.rows.stop)
    tables = [tensor.flat().reshape(tensor.shape)[rows] for tensor in (pair.cos, pair.sin)]
    require(all(np.isfinite(table).all() for table in tables), "the RoPE tables are not finite")
    gain, (length, count) = float(tables[0][0, 0]), tables[0].shape

    # The estimate from each position is exact enough to unwrap the angle at twice that position.
    frequencies = np.zeros(count)
    for position in [*(1 << i for i in range((length - 1).bit_length())), length - 1]:
        angles = np.arctan2(*(table[position].astype(np.float64) for table in reversed(tables)))
        turns = np.round((frequencies * position - angles) / math.tau)
        frequencies = (angles + turns * math.tau) / position

    rounded, step = frequencies.astype(np.float32), _STEPS[float_encoding(pair.cos).precision]
    for start, stop in slabs((length, count)):
        angles32 = np.outer(np.arange(start, stop, dtype=np.float32), rounded)
        tolerance = gain * (4 * step + np.abs(angles32) * 2**-21)  # angles are rounded too
        for table, function in zip(tables, (np.cos, np.sin), strict=True):
            error = np.abs(table[start:stop].astype(np.float32) - gain * function(angles32))
            require(
                (error <= tolerance).all(), "the RoPE tables are not those of fixed frequencies"
            )
    return rounded, gain
