"""Verifies the subgraphs that compute lengths, positions, the mask and GQA's repeated heads.

Each exporter writes these differently, so they are not matched node by node. Instead they may use
only a few operators, and are evaluated on probe inputs up to the longest context.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finback.formats.onnx.walker import Walker, require

_MOVES = {"Concat", "Expand", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SHAPES = {"Constant", "ConstantOfShape", "Equal", "Gather", "Mul", "Shape", "Slice", "Where"}
_MASKS = _MOVES | _SHAPES | {"Add", "Cast", "Less", "Range", "ReduceSum", "Sub", "Tile"}
_MASKS |= {"Greater", "GreaterOrEqual", "ReduceMax"}


class Prober:
    def __init__(self, walker: Walker, tokens: str, mask: str, positions: str) -> None:
        self._walker, self._names = walker, (tokens, mask, positions)
        self._checked: set[str] = set()

    def check_lengths(self, last: str, total: str, context: int) -> None:
        for name, less in ((last, 1), (total, 0)):
            for _, length, got in self._probe(name, context):
                require(got.size == 1 and got.item() == length - less, f"{name} is not the length")

    def shift(self, positions: str, length: int) -> int:
        """Returns the offset that the graph adds to positions in a sequence of `length` tokens."""
        return int(self._value(positions, 1, length).item()) - (length - 1)

    def check_positions(self, name: str, context: int, shift: int) -> None:
        """Checks that the graph value called `name` evaluates to the tokens' position ids.

        In a sequence of more than `shift` tokens, every position must be offset by `shift`.
        """
        for rows, length, got in self._probe(name, context, shift):
            wanted = np.arange(length - rows, length)[None] + shift * (length > shift)
            require(np.array_equal(got, wanted), f"{name} is not the positions")

    def check_longer(self, name: str, than: int, context: int) -> None:
        for _, length, got in self._probe(name, context, than):
            is_right = got.size == 1 and got.item() == (length > than)
            require(is_right, f"{name} does not tell long sequences from short ones")

    def check_causal(self, name: str, context: int) -> None:
        for rows, length, got in self._probe(name, context):
            visible = np.tri(rows, length, length - rows, dtype=bool)
            fits = got.shape[-2:] == visible.shape
            is_causal = fits and np.where(visible, got == 0, got < -1e4).all()
            require(is_causal, f"{name} is not a causal mask")

    def trace_repeat(self, name: str, heads: int, size: int) -> tuple[str, str, str]:
        """Verifies that the graph value called `name` is the KV heads, repeated for GQA.

        Returns the names of the new tokens' keys or values, the past input and the present output.
        """
        nodes, sources = self._walker.ancestors(name, _MOVES | _SHAPES)
        inputs, outputs = self._walker.file.inputs, self._walker.file.outputs
        sources -= self._walker.file.initializers.keys()
        pasts, news = sources & inputs.keys(), sources - inputs.keys()
        presents = [output for node in nodes for output in node.output if output in outputs]
        otherwise = f"{name} is not a cache's heads, repeated"
        require(len(pasts) == len(news) == len(presents) == 1, otherwise)
        [past], [new], [present] = pasts, news, presents

        kv_heads, random = inputs[past].dims[1] or 1, np.random.default_rng(0)
        for rows, before in ((3, 0), (1, 5)):
            shape = (1, kv_heads, before + rows, size)
            whole = random.standard_normal(shape).astype(inputs[past].dtype)
            feeds = {past: whole[:, :, :before], new: _side_by_side(whole[:, :, before:])}
            repeated, kept = self._walker.evaluate(nodes, [name, present], feeds)
            wanted = _side_by_side(whole.repeat(heads // kv_heads, 1))
            same = np.array_equal(kept, whole) and np.array_equal(repeated, wanted)
            require(same, otherwise)
        return new, past, present

    def _probe(
        self, name: str, context: int, edge: int = 0
    ) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Yields (new tokens, total length, value of `name`) for each probe input.

        Lengths on both sides of `edge` are included. A value that was probed before yields nothing.
        """
        if name in self._checked:
            return
        self._checked.add(name)
        # No probe has several new tokens after cached ones: GenAI's own mask is wrong for that.
        sizes = [(5, 5), (67, 67), (1, 7), (1, context)] + [(1, edge), (1, edge + 1)] * bool(edge)
        for rows, length in sizes:
            yield rows, length, self._value(name, rows, length)

    def _value(self, name: str, rows: int, length: int) -> NDArray[Any]:
        nodes, sources = self._walker.ancestors(name, _MASKS)
        inputs = self._walker.file.inputs
        given = (
            np.arange(rows)[None] + 2,
            np.ones((1, length)),
            np.arange(length - rows, length)[None],
        )
        feeds = {
            n: x.astype(inputs[n].dtype)
            for n, x in zip(self._names, given, strict=True)
            if n in inputs
        }
        for past in sources & inputs.keys() - feeds.keys():  # read only for its length
            feeds[past] = np.zeros((1, 1, length - rows, 1), inputs[past].dtype)
        return feeds[name] if name in feeds else self._walker.evaluate(nodes, [name], feeds)[0]


def _side_by_side(heads: NDArray[Any]) -> NDArray[Any]:
    return heads.transpose(0, 2, 1, 3).reshape(1, heads.shape[2], -1)
