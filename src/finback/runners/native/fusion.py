"""Merging a graph's nodes into the steps that the C++ plan has. Each step costs a barrier."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TypeAlias

from finback.models.graph import (
    Add,
    Attention,
    Concat,
    Embed,
    Experts,
    Graph,
    Input,
    LatentAttention,
    Linear,
    Node,
    Norm,
    Param,
    SwiGLU,
    Value,
)
from finback.runners.native.absorbed import absorbed as halves_of


@dataclass(frozen=True)
class Product:
    linear: Linear
    out: Value
    residual: Value | None = None
    begins: Norm | None = None  # of `out`; the step that reads the norm ends it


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


@dataclass(frozen=True)
class PerHead(Node):
    """Each head's own matrix, on the first of that head's columns."""

    weight: Param
    heads: int


@dataclass(frozen=True)
class Absorbed(Node):
    """Each head's weighted sum of latents, from the queries, the same absorbed, and the latent."""

    whole: LatentAttention


@dataclass(frozen=True)
class Routed:
    node: Experts
    scores: Value
    out: Value  # with the residual, which the shared expert has brought


Step: TypeAlias = Node | Products | Gated | Routed | Narrow


def fuse(graph: Graph, kept: Collection[Value] = ()) -> list[Step]:
    """The graph's outputs, and any `kept` values, are written in full."""
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    readers.update(graph.outputs.values())
    linears = {node.out: node for node in graph.of_kind(Linear) if readers[node.out] == 1}
    mixtures = {node.out: node for node in graph.of_kind(Experts)}
    absorbed = {value for node in graph.of_kind(SwiGLU) for value in node.inputs}
    absorbed |= {mixtures.get(node.inputs[1], node).inputs[1] for node in graph.of_kind(Add)}
    if loose := absorbed - linears.keys():
        raise NotImplementedError(f"{loose.pop().name} is not a product with a single reader")

    def added(branch: Value, residual: Value, out: Value) -> Products:
        return Products(linears[branch].inputs[0], (Product(linears[branch], out, residual),))

    steps: list[Step] = []
    for node in graph.nodes:
        if isinstance(node, Input | Embed | Norm | Concat | Attention):
            steps.append(node)
        elif isinstance(node, LatentAttention):
            steps += _absorbed_form(node)
        elif isinstance(node, SwiGLU):
            gate, up = (linears[value] for value in node.inputs)
            steps.append(Gated(gate.inputs[0], gate, up, node.out))
        elif isinstance(node, Add) and (experts := mixtures.get(node.inputs[1])):
            x, shared = experts.inputs
            scores = Value(experts.router.name, experts.routing.experts)
            steps.append(added(shared, node.inputs[0], shared))
            steps.append(
                Products(x, (Product(Linear(scores, (x,), experts.router, None), scores),))
            )
            steps.append(Routed(experts, scores, node.out))
        elif isinstance(node, Add):
            steps.append(added(node.inputs[1], node.inputs[0], node.out))
        elif isinstance(node, Linear) and node.out not in absorbed:
            products = (Product(node, node.out),)
            if steps and isinstance(last := steps[-1], Products) and last.x == node.inputs[0]:
                steps[-1] = Products(last.x, last.products + products)
            else:
                steps.append(Products(node.inputs[0], products))
    steps = _narrowed(steps, graph.outputs.get("states"))
    return _with_split_norms(steps, {*kept, *graph.outputs.values()})


def reads(step: Step) -> list[tuple[Value, bool]]:
    """Each value that a step reads, and whether it reads it as int8 blocks."""
    match step:
        case Products(x, products):
            residuals = [(p.residual, False) for p in products if p.residual]
            return [(x, p.linear.weight.encoding.quantized) for p in products] + residuals
        case Gated(x, gate, up):
            return [(x, linear.weight.encoding.quantized) for linear in (gate, up)]
        case Routed(node, scores):
            x, shared = node.inputs
            forms = {p.encoding.quantized for expert in node.experts for p in expert[:2]}
            return [(x, form) for form in forms] + [(shared, False), (scores, False)]
        case Narrow(values) | Node(inputs=values):
            return [(value, False) for value in values]


def writes(step: Step) -> list[Value]:
    match step:
        case Products(_, products):
            return [p.out for p in products] + [p.begins.out for p in products if p.begins]
        case Narrow(values):
            return list(values)
        case _:
            return [step.out]


def _absorbed_form(node: LatentAttention) -> list[Step]:
    """For prefill too, though it costs more there: a row must not depend on how it was reached."""
    (q, latent), (keys, values) = node.inputs, halves_of(node)
    queries, sums = (
        Value(f"{node.out.name}.{name}", node.heads * node.latent.rank) for name in ("q", "sums")
    )
    return [
        PerHead(queries, (q,), keys, node.heads),
        Absorbed(sums, (q, queries, latent), node),
        PerHead(node.out, (sums,), values, node.heads),
    ]


def _with_split_norms(steps: list[Step], kept: Collection[Value]) -> list[Step]:
    """A norm between two products becomes part of both, and is no longer one thread's work."""
    readers = Counter(value for step in steps for value in dict(reads(step)))
    merged = steps[:1]
    for step, following in zip(steps[1:], [*steps[2:], None], strict=True):
        match merged[-1], step, following:
            case Products(x, (*others, last)), Norm(out) as norm, Products(read) | Gated(read) if (
                norm.inputs == (last.out,)
                and norm.weight.shape[0] == out.width
                and read == out
                and readers[out] == 1
                and out not in kept
                and last.residual
            ):
                merged[-1] = Products(x, (*others, replace(last, begins=norm)))
            case _:
                merged.append(step)
    return merged


def _narrowed(steps: list[Step], states: Value | None) -> list[Step]:
    """Past the last attention no row needs another, so a prompt skips that layer's products."""
    attends = (
        i
        for i, step in enumerate(steps)
        if isinstance(step, Attention | Absorbed) or states in writes(step)
    )
    cut = 1 + max(attends, default=0)
    earlier = {value for step in steps[:cut] for value in writes(step)}
    live = dict.fromkeys(v for step in steps[cut:] for v, _ in reads(step) if v in earlier)
    return [*steps[:cut], Narrow(tuple(live)), *steps[cut:]]
