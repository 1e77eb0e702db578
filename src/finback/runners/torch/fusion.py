"""Merging a graph's nodes into steps. A small model's speed is set by how few they are."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import TypeAlias

from finback.models.graph import (
    Add,
    Cached,
    Experts,
    Graph,
    Linear,
    Node,
    Norm,
    Param,
    SwiGLU,
    Value,
)
from finback.quant.encoding import Encoding
from finback.runners.torch.weights import band

# A launch costs about as long as reading 8 MB, which is what 4 more bits add to so many weights.
_WORTH_A_LAUNCH = 16_000_000


@dataclass(frozen=True)
class Stack:
    """Weights that are held as one matrix: one above the other, or with their rows in turns."""

    params: tuple[Param, ...]
    encoding: Encoding
    interleaved: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(param.shape[0] for param in self.params), self.params[0].shape[1]

    @property
    def turns(self) -> int:
        return len(self.params) if self.interleaved else 1


@dataclass(frozen=True)
class Product:
    """Linears of one input. With `gated`, they are a gate and an up, and that is their SwiGLU."""

    linears: tuple[Linear, ...]
    encoding: Encoding
    gated: Value | None = None

    @property
    def stack(self) -> Stack:
        weights = tuple(linear.weight for linear in self.linears)
        return Stack(weights, self.encoding, interleaved=self.gated is not None)


@dataclass(frozen=True)
class AddNorm:
    add: Add
    norm: Norm


@dataclass(frozen=True)
class Narrow:
    """Keeps only the wanted rows of every value, for all later steps."""


@dataclass(frozen=True)
class KeepStates:
    """Puts all rows of a value where an MTP layer will look for them."""

    states: Value


Step: TypeAlias = Node | Product | AddNorm | Narrow | KeepStates


def fuse(graph: Graph) -> list[Step]:
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    readers.update(graph.outputs.values())
    steps: list[Step] = []
    for node in graph.nodes:
        step: Step = Product((node,), node.weight.encoding) if isinstance(node, Linear) else node
        if steps and (merged := _merged(steps[-1], step, readers)):
            steps[-1] = merged
        else:
            steps.append(step)
    steps = [part for step in steps for part in _on_whole_bands(step)]
    if states := graph.outputs.get("states"):
        cut = next(i for i, step in enumerate(steps) if states in reads(step))
        return [*steps[:cut], KeepStates(states), Narrow(), *steps[cut:]]
    # Past the last attention no row needs another, so a prompt skips that layer's products.
    cut = 1 + max((i for i, step in enumerate(steps) if _needs_all_rows(step)), default=0)
    return [*steps[:cut], Narrow(), *steps[cut:]]


def reads(step: Step) -> tuple[Value, ...]:
    match step:
        case Product(linears):
            return linears[0].inputs
        case AddNorm(add):
            return add.inputs
        case Narrow():
            return ()
        case KeepStates(states):
            return (states,)
        case Node():
            return step.inputs


def _needs_all_rows(step: Step) -> bool:
    """Other ranks count on this one in an exchange, even if it wants no row itself."""
    return isinstance(step, Cached) or (isinstance(step, Experts) and step.wires is not None)


def _merged(first: Step, second: Step, readers: Counter[Value]) -> Step | None:
    match first, second:
        case Add() as add, Norm() as norm if norm.inputs == (add.out,):
            return AddNorm(add, norm)
        case Product(linears, _, None) as product, SwiGLU(out, inputs):
            alone = all(readers[value] == 1 for value in inputs)
            if alone and inputs == tuple(linear.out for linear in linears):
                return replace(product, gated=out)
        case Product(_, _, None) as upper, Product() as lower if reads(upper) == reads(lower):
            if encoding := _shared_encoding(upper, lower):
                return Product(upper.linears + lower.linears, encoding)
    return None


def _shared_encoding(*products: Product) -> Encoding | None:
    """8-bit codes hold 4-bit ones exactly, so int4 queries can join int8 keys and values."""
    narrow, wide = sorted(products, key=lambda product: product.encoding.bits)
    if narrow.encoding == wide.encoding:
        return wide.encoding
    small = sum(math.prod(linear.weight.shape) for linear in narrow.linears) <= _WORTH_A_LAUNCH
    holds = replace(narrow.encoding, precision="int8") == wide.encoding
    return wide.encoding if small and holds and not narrow.encoding.minifloat else None


def _on_whole_bands(step: Step) -> list[Step]:
    """Of matrices one above the other, only the lowest may end within a square block of scales."""
    if not isinstance(step, Product) or step.gated:
        return [step]
    partial = [each for each in step.linears if each.out.width % band(step.encoding)]
    whole = [each for each in step.linears if each not in partial]
    stacks = [(*whole, *partial[:1]), *((each,) for each in partial[1:])]
    return [Product(linears, step.encoding) for linears in stacks]
