"""Merging a graph's nodes into the steps that the C++ plan has. Each step costs a barrier."""

from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

from finback.models.graph import (
    Add,
    Attention,
    Embed,
    Graph,
    Input,
    Linear,
    Node,
    Norm,
    SwiGLU,
    Value,
)


@dataclass(frozen=True)
class Product:
    linear: Linear
    out: Value
    residual: Value | None = None


@dataclass(frozen=True)
class Products:
    """Linears of one input, each perhaps with the addition that follows it."""

    x: Value
    products: tuple[Product, ...]


@dataclass(frozen=True)
class Gated:
    x: Value
    gate: Linear
    up: Linear
    out: Value


@dataclass(frozen=True)
class Narrow:
    """Writes these values anew with only the wanted rows, on which all later steps run."""

    values: tuple[Value, ...]


Step: TypeAlias = Input | Embed | Norm | Attention | Products | Gated | Narrow


def fuse(graph: Graph) -> list[Step]:
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    readers.update(graph.outputs.values())
    linears = {node.out: node for node in graph.of_kind(Linear) if readers[node.out] == 1}
    absorbed = {value for node in graph.of_kind(SwiGLU) for value in node.inputs}
    absorbed |= {node.inputs[1] for node in graph.of_kind(Add)}
    if loose := absorbed - linears.keys():
        raise NotImplementedError(f"{loose.pop().name} is not a product with a single reader")

    steps: list[Step] = []
    for node in graph.nodes:
        if isinstance(node, Input | Embed | Norm | Attention):
            steps.append(node)
        elif isinstance(node, SwiGLU):
            gate, up = (linears[value] for value in node.inputs)
            steps.append(Gated(gate.inputs[0], gate, up, node.out))
        elif isinstance(node, Add):
            branch = linears[node.inputs[1]]
            steps.append(Products(branch.inputs[0], (Product(branch, node.out, node.inputs[0]),)))
        elif isinstance(node, Linear) and node.out not in absorbed:
            products = (Product(node, node.out),)
            if steps and isinstance(last := steps[-1], Products) and last.x == node.inputs[0]:
                steps[-1] = Products(last.x, last.products + products)
            else:
                steps.append(Products(node.inputs[0], products))
    return _narrowed(steps)


def reads(step: Step) -> list[tuple[Value, bool]]:
    """Each value that a step reads, and whether it reads it as int8 blocks."""
    match step:
        case Products(x, products):
            residuals = [(p.residual, False) for p in products if p.residual]
            return [(x, p.linear.weight.encoding.quantized) for p in products] + residuals
        case Gated(x, gate, up):
            return [(x, linear.weight.encoding.quantized) for linear in (gate, up)]
        case Narrow(values) | Node(inputs=values):
            return [(value, False) for value in values]


def writes(step: Step) -> list[Value]:
    match step:
        case Products(_, products):
            return [product.out for product in products]
        case Narrow(values):
            return list(values)
        case _:
            return [step.out]


def _narrowed(steps: list[Step]) -> list[Step]:
    """Past the last attention no row needs another, so a prompt skips that layer's products."""
    cut = 1 + max((i for i, step in enumerate(steps) if isinstance(step, Attention)), default=0)
    earlier = {value for step in steps[:cut] for value in writes(step)}
    live = dict.fromkeys(v for step in steps[cut:] for v, _ in reads(step) if v in earlier)
    return [*steps[:cut], Narrow(tuple(live)), *steps[cut:]]
