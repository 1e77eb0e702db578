"""From a graph to a list of calls on tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor

from finback.graph.graph import Graph
from finback.graph.ops import (
    Add,
    AllGather,
    AllReduce,
    Attention,
    Cached,
    Concat,
    Embed,
    Experts,
    Input,
    LatentAttention,
    Node,
    Norm,
    SwiGLU,
    Value,
)
from finback.graph.passes.fuse import AddNorm, GatedMatmul, Matmul, SelectRows
from finback.graph.passes.liveness import last_reads
from finback.graph.passes.precision import float_encoding
from finback.quant.encoding import FP16, FP32
from finback.runners.torch import collectives
from finback.runners.torch.all_to_all import dispatch_and_combine
from finback.runners.torch.cache import Cache
from finback.runners.torch.device import Device
from finback.runners.torch.fusion import Stack, fused, stack_of
from finback.runners.torch.inputs import PAGE, Inputs
from finback.runners.torch.loader import Loader
from finback.runners.torch.weights import FLOAT_TYPES

Values: TypeAlias = dict[Value, Tensor]
Call: TypeAlias = Callable[..., Values]  # takes the inputs and what a step reads; gives its writes


class Program:
    """A forward pass. With kernels it never waits for the device, so it can be captured."""

    def __init__(self, graph: Graph, loader: Loader, device: Device) -> None:
        self._floats = cached = float_encoding(graph)
        self._wire = FLOAT_TYPES[cached.precision]
        if not (device.is_gpu or device.kernels):
            # A CPU is fastest in fp32, and caches as the native runner does.
            self._floats, cached = FP32, FP32 if cached == FP32 else FP16
        self._dtype = FLOAT_TYPES[self._floats.precision]
        self._cached, self._fp8 = FLOAT_TYPES[cached.precision], device.fp8
        self.cache = Cache(device.place)
        self.logits = graph.outputs["logits"]
        self._in_fp32 = {self.logits, *(node.inputs[0] for node in graph.of_kind(AllGather))}
        self._assists: list[Callable[[], object]] = []
        self._ops = device.ops
        self._tensor = cache(partial(torch.tensor, dtype=torch.float32, device=device.place))

        self._states, steps = graph.outputs.get("states"), fused(graph)
        self._steps = [
            (node, self._lower(node, loader), dead)
            for node, dead in zip(steps.nodes, last_reads(steps), strict=True)
        ]

    def run(self, inputs: Inputs) -> Tensor:
        """The logits of the wanted rows, in fp32."""
        values: Values = {}
        for node, call, dead in self._steps:
            outputs = call(inputs, *(values[value] for value in node.inputs))
            if isinstance(node, SelectRows) and not len(first := outputs[node.out]):
                return first.new_empty((0, self.logits.width), dtype=torch.float32)
            values = {value: x for value, x in values.items() if value not in dead} | outputs
        return values[self.logits]

    def assist(self) -> None:
        """A pass with no rows of this rank's own, in which its experts serve the others."""
        for assist in self._assists:
            assist()

    def _lower(self, step: Node, loader: Loader) -> Call:
        ops, dtype = self._ops, self._dtype
        match step:
            case Embed():
                return self._embed(step, loader)
            case AllReduce(out):
                return lambda _, x: {out: collectives.all_reduce(x)}
            case AllGather(out):
                return lambda _, x: {out: collectives.all_gather(x, out.width)}
            case Norm(out, _, param, epsilon):
                weight = loader.vector(param)
                return lambda _, x: {out: ops.norm(x, None, weight, epsilon, dtype)[1]}
            case AddNorm(total, _, Norm(out, _, param, epsilon)):
                weight, outs = loader.vector(param), (total, out)
                return lambda _, x, branch: dict(
                    zip(outs, ops.norm(x, branch, weight, epsilon, dtype), strict=True)
                )
            case Input(out):
                return lambda inputs: {out: inputs.given}
            case SelectRows(_, values):
                return partial(self._select_rows, values)
            case Add(out):
                return lambda _, x, branch: {out: x + branch}
            case Concat(out):
                return lambda _, *parts: {out: torch.cat(parts, 1)}
            case SwiGLU(out):
                return lambda _, gate, up: {out: ops.swiglu(gate, up)}
            case Matmul() | GatedMatmul():
                return self._matmul(step, loader)
            case Attention():
                return self._attention(step)
            case LatentAttention():
                return self._latent_attention(step, loader)
            case Experts():
                return self._experts(step, loader)
        raise NotImplementedError(f"The torch runner has no {type(step).__name__}")

    def _embed(self, node: Embed, loader: Loader) -> Call:
        ops, part = self._ops, node.table.part
        table = loader.matrix(Stack((node.table,), node.table.encoding))
        if part is None:
            return lambda inputs: {node.out: ops.embed(table, inputs)}

        def call(inputs: Inputs) -> Values:
            rows = inputs.known_tokens() - part.start
            own = rows.clamp(0, len(table) - 1)
            return {
                node.out: ops.embed(table, replace(inputs, tokens=own)) * (own == rows)[:, None]
            }

        return call

    def _select_rows(self, values: Sequence[Value], inputs: Inputs, *tensors: Tensor) -> Values:
        whole = dict(zip(values, tensors, strict=True))
        if self._states:  # an MTP layer will look there for all rows
            inputs.states.copy_(whole[self._states])
        if inputs.wanted is None:
            return whole
        return {value: x.index_select(0, inputs.wanted) for value, x in whole.items()}

    def _matmul(self, step: Matmul | GatedMatmul, loader: Loader) -> Call:
        ops, stack, outs = self._ops, stack_of(step), step.outputs
        matrix = loader.matrix(stack)
        bias = loader.biases(stack, [linear.bias for linear in step.linears])
        widths = [out.width for out in outs]
        dtype = torch.float32 if self._in_fp32.intersection(outs) else self._dtype

        def call(_: Inputs, x: Tensor) -> Values:
            y = ops.linear(x, matrix, bias, dtype, gated=stack.interleaved)
            return dict(zip(outs, y.split(widths, 1), strict=True))

        return call

    def _attention(self, node: Attention) -> Call:
        ops, frequencies = self._ops, self._tensor(node.rope.frequencies)
        layer = self._pages(node, 2, node.kv_heads, PAGE, node.head_size)

        def call(inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Values:
            pages = layer()
            q = ops.rope_and_cache(q, k, v, frequencies, node.rope.gain, pages, inputs)
            return {node.out: ops.attention(q, pages, node.scale, inputs)}

        return call

    def _latent_attention(self, node: LatentAttention, loader: Loader) -> Call:
        """Each head's query goes into the latents' space, and what it finds comes back out."""
        ops, frequencies, latent = self._ops, self._tensor(node.rope.frequencies), node.latent
        layer, weight = self._pages(node, PAGE, node.cached), loader.vector(node.norm)
        # In floats, as its keys' half is used transposed, across any blocks.
        up = loader.matrix(Stack((node.up,), self._floats)).data.view(node.heads, -1, latent.rank)
        keys, values = up.split([latent.nope_dim, latent.value_dim], 1)

        def call(inputs: Inputs, q: Tensor, kv: Tensor) -> Values:
            pages, heads = layer(), q.unflatten(1, (node.heads, -1))
            plain, rotary = heads.split([latent.nope_dim, latent.rope_dim], 2)
            rotary = ops.latent_rope_and_cache(rotary, kv, weight, frequencies, node, pages, inputs)
            found = ops.latent_attention(_by_head(plain, keys), rotary, pages, latent.scale, inputs)
            return {node.out: _by_head(found, values.mT).flatten(1)}

        return call

    def _experts(self, node: Experts, loader: Loader) -> Call:
        ops, no_bias = self._ops, (0.0,) * node.routing.experts
        bias = loader.vector(node.bias) if node.bias else self._tensor(no_bias)
        router = loader.matrix(Stack((node.router,), FP32))
        gate_up = loader.experts([(expert.gate, expert.up) for expert in node.experts])
        down = loader.experts([(expert.down,) for expert in node.experts])

        held, all_to_all = len(node.experts), node.all_to_all

        def for_other_ranks(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            return ops.experts(x, chosen, weights, gate_up, down, torch.zeros_like(x))

        def call(inputs: Inputs, x: Tensor, shared: Tensor | None = None) -> Values:
            shared = torch.zeros_like(x) if shared is None else shared
            scores = ops.linear(x.float(), router, None, torch.float32)
            # Rows are left out only of a batch that has no padding.
            positions = inputs.positions if inputs.wanted is None else None
            chosen, weights = ops.route(scores, bias, node.routing, positions)
            if all_to_all:
                routed = dispatch_and_combine(
                    x, chosen, weights, held, for_other_ranks, all_to_all, self._wire
                )
                return {node.out: (shared + routed).to(x.dtype)}
            if held < node.routing.experts:
                own = chosen - node.first
                chosen = torch.where((own >= 0) & (own < held), own, -1)
            return {node.out: ops.experts(x, chosen, weights, gate_up, down, shared)}

        if all_to_all:
            x = bias.new_empty((0, node.out.width), dtype=self._dtype)
            weights = bias.new_empty((0, node.routing.chosen))
            idle = partial(
                dispatch_and_combine,
                x,
                weights.int(),
                weights,
                held,
                for_other_ranks,
                all_to_all,
                self._wire,
            )
            self._assists.append(idle)
        return call

    def _pages(self, node: Cached, *shape: int) -> Callable[[], Tensor]:
        return self.cache.add_layer(self._fp8 if node.fp8 else self._cached, *shape)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[row, head, in] times [head, in, out]. The BLAS takes the strides, so nothing is copied."""
    out = x.new_empty((*x.shape[:2], matrices.shape[2]))
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
