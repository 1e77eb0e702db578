"""Tensors that hold several of a graph's weights, each of which is then read as a view.

A graph has a weight for each projection and each expert, so that each can have its own encoding and
be split among ranks. Two layouts put them together:

- Fused: the rows of `qkv_proj` are those of q, k and v in turn, and `gate_up_proj` likewise.
- Stacked: `experts.gate_up_proj` and `experts.down_proj` hold all experts, and `_bias` their
  biases. Gates and ups alternate. In floats each matrix is transposed; in MXFP4, as `_blocks` and
  `_scales`, it is not.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from finback.errors import InputError
from finback.formats.base import RowRange, Shapes, Weight
from finback.formats.scaled import ScaledWeight
from finback.formats.tensor_file import StoredTensor
from finback.quant.encoding import Encoding
from finback.quant.small_floats import MXFP4

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_OF_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class _Fusion(NamedTuple):
    shape: tuple[int, ...]
    parts: Shapes


def fused_name(module: str) -> str:
    """That of the module which holds this one, in a file that fuses projections."""
    parent, _, own = module.rpartition(".")
    return next((f"{parent}.{whole}" for whole, parts in _FUSED.items() if own in parts), module)


def fusions(wanted: Shapes, stored: Collection[str]) -> dict[str, _Fusion]:
    """The fused matrices among these tensors, which may be quantised and so have other suffixes."""
    found = {}
    for module in {name.rpartition(".")[0] for name in stored}:
        parent, _, own = module.rpartition(".")
        names = [f"{parent}.{part}.weight" for part in _FUSED.get(own, ())]
        if names and all(name in wanted for name in names):
            shape = (sum(wanted[name][0] for name in names), wanted[names[0]][1])
            found[f"{module}.weight"] = _Fusion(shape, {name: wanted[name] for name in names})
    return found


def unfused(tensors: Mapping[str, Weight], fused: Mapping[str, _Fusion]) -> dict[str, Weight]:
    views = dict(tensors)
    for name in fused.keys() & tensors.keys():
        whole, (shape, parts), start = views.pop(name), fused[name], 0
        if whole.shape != shape:
            raise _misshapen(name, whole.shape, shape)
        for part, (rows, _) in parts.items():
            if start % whole.encoding.block_rows:
                raise InputError(
                    f"{name} has blocks of {whole.encoding.precision} that span two of its "
                    "projections. Open the original model, which Finback quantises itself."
                )
            views[part], start = RowRange(whole, start, rows), start + rows
    return views


def unstacked(
    stored: Mapping[str, StoredTensor], wanted: Shapes
) -> tuple[dict[str, Weight], dict[str, StoredTensor]]:
    """The experts' weights that lie in stacks, and the tensors that are no such stack."""
    stacks = {name.rpartition(".")[0] for name in stored if name.endswith(".gate_up_proj_bias")}
    matches = [
        m for m in map(_OF_EXPERT.fullmatch, wanted if stacks else ()) if m and m[1] in stacks
    ]
    count = 1 + max((int(match[2]) for match in matches), default=0)
    views, rest = dict[str, Weight](), dict(stored)

    def take(name: str, expert: int, shape: tuple[int, ...]) -> StoredTensor:
        if (stack := stored.get(name)) is None or stack.shape != (count, *shape):
            raise _misshapen(name, stack.shape if stack else None, (count, *shape))
        rest.pop(name, None)
        size = (stack.stop - stack.start) // count
        start = stack.start + expert * size
        return replace(stack, shape=shape, start=start, stop=start + size)

    for match in matches:
        parent, expert, part, kind = match[1], int(match[2]), match[3], match[4]
        name = f"{parent}.{'down' if part == 'down' else 'gate_up'}_proj"
        step, first, shape = 1 if part == "down" else 2, int(part == "up"), wanted[match[0]]
        rows, columns = step * shape[0], shape[-1]
        if kind == "bias":
            views[match[0]] = _Strided(take(f"{name}_bias", expert, (rows,)), first, step)
        elif f"{name}_blocks" in stored:
            blocks = -(-columns // MXFP4.block)
            codes = take(f"{name}_blocks", expert, (rows, blocks, MXFP4.block // 2))
            scales = take(f"{name}_scales", expert, (rows, blocks))
            views[match[0]] = _in_mxfp4(codes, scales, first, step)
        else:
            views[match[0]] = _Strided(take(name, expert, (columns, rows)), first, step)
    return views, rest


@dataclass(frozen=True)
class _Strided:
    """Its rows are every so many of a vector's values, or of a matrix's columns."""

    whole: StoredTensor
    first: int
    step: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.whole.shape[-1] // self.step, *self.whole.shape[:-1])

    @property
    def encoding(self) -> Encoding:
        return self.whole.encoding

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        whole, start, stop = self.whole, start * self.step, stop * self.step
        if len(whole.shape) == 1:
            rows = whole.rows(start, stop)
        else:
            rows = whole.columns(start, stop - start).rows(0, whole.shape[0]).T
        return rows[self.first :: self.step].copy()


def _in_mxfp4(codes: StoredTensor, scales: StoredTensor, first: int, step: int) -> ScaledWeight:
    """Alternate rows are the left or the right half of rows that are twice as long."""
    if codes.dtype != "U8" or scales.dtype not in ("U8", "F8_E8M0"):
        raise InputError(f"{codes.path}: {codes.name} and its scales must be U8. Fetch it again.")
    rows, blocks = scales.shape

    def own(tensor: StoredTensor, width: int) -> StoredTensor:
        return replace(tensor, shape=(rows // step, step * width)).columns(first * width, width)

    return ScaledWeight(own(codes, blocks * codes.shape[2]), own(scales, blocks), MXFP4)


def _misshapen(name: str, found: tuple[int, ...] | None, shape: tuple[int, ...]) -> InputError:
    fault = "is missing" if found is None else f"has the shape {list(found)}"
    return InputError(
        f"{name} {fault}, but the config calls for {list(shape)}. Check that the config and the "
        "weights belong together."
    )
