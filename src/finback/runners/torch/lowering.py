"""From a graph to a list of calls on tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor

from finback.models.graph import (
    AllGather,
    AllReduce,
    Attention,
    Cached,
    Concat,
    Embed,
    Experts,
    Graph,
    Input,
    LatentAttention,
    Norm,
    SwiGLU,
    Value,
)
from finback.models.precision import float_encoding
from finback.quant.encoding import FP16, FP32
from finback.runners.torch import collectives
from finback.runners.torch.cache import Cache
from finback.runners.torch.device import Device
from finback.runners.torch.exchange import exchange
from finback.runners.torch.fusion import (
    AddNorm,
    KeepStates,
    Narrow,
    Product,
    Stack,
    Step,
    fuse,
    reads,
)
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
        self._forms = device.forms
        self._tensor = cache(partial(torch.tensor, dtype=torch.float32, device=device.place))

        steps = fuse(graph)
        last_reader = {value: index for index, step in enumerate(steps) for value in reads(step)}
        self._steps = [
            (
                None if isinstance(step, Narrow) else self._lower(step, loader),
                reads(step),
                {value for value in reads(step) if last_reader[value] == index},
            )
            for index, step in enumerate(steps)
        ]

    def run(self, inputs: Inputs) -> Tensor:
        """The logits of the wanted rows, in fp32."""
        values: Values = {}
        for call, arguments, spent in self._steps:
            if call:
                values |= call(inputs, *(values[value] for value in arguments))
            elif inputs.wanted is not None:
                if not len(inputs.wanted):
                    return inputs.wanted.new_empty((0, self.logits.width), dtype=torch.float32)
                values = {value: x.index_select(0, inputs.wanted) for value, x in values.items()}
            for value in spent:
                del values[value]
        return values[self.logits]

    def assist(self) -> None:
        """A pass with no rows of this rank's own, in which its experts serve the others."""
        for assist in self._assists:
            assist()

    def _lower(self, step: Step, loader: Loader) -> Call:
        forms, dtype = self._forms, self._dtype
        match step:
            case Embed():
                return self._embed(step, loader)
            case AllReduce(out):
                return lambda _, x: {out: collectives.all_reduce(x)}
            case AllGather(out):
                return lambda _, x: {out: collectives.all_gather(x, out.width)}
            case Norm(out, _, param, epsilon):
                weight = loader.vector(param)
                return lambda _, x: {out: forms.norm(x, None, weight, epsilon, dtype)[1]}
            case AddNorm(add, Norm(out, _, param, epsilon)):
                weight, outs = loader.vector(param), (add.out, out)
                return lambda _, x, branch: dict(
                    zip(outs, forms.norm(x, branch, weight, epsilon, dtype), strict=True)
                )
            case Input(out):
                return lambda inputs: {out: inputs.given}
            case KeepStates():
                return _keep_states
            case Concat(out):
                return lambda _, *parts: {out: torch.cat(parts, 1)}
            case SwiGLU(out):
                return lambda _, gate, up: {out: forms.swiglu(gate, up)}
            case Product():
                return self._product(step, loader)
            case Attention():
                return self._attention(step)
            case LatentAttention():
                return self._latent_attention(step, loader)
            case Experts():
                return self._experts(step, loader)
        raise NotImplementedError(f"The torch runner has no form for {type(step).__name__}")

    def _embed(self, node: Embed, loader: Loader) -> Call:
        forms, part = self._forms, node.table.part
        table = loader.matrix(Stack((node.table,), node.table.encoding))
        if part is None:
            return lambda inputs: {node.out: forms.embed(table, inputs)}

        def call(inputs: Inputs) -> Values:
            rows = inputs.known_tokens() - part.start
            own = rows.clamp(0, len(table) - 1)
            return {
                node.out: forms.embed(table, replace(inputs, tokens=own)) * (own == rows)[:, None]
            }

        return call

    def _product(self, step: Product, loader: Loader) -> Call:
        forms, matrix = self._forms, loader.matrix(step.stack)
        bias = loader.biases(step.stack, [linear.bias for linear in step.linears])
        outs = [step.gated] if step.gated else [linear.out for linear in step.linears]
        widths = [out.width for out in outs]
        dtype = torch.float32 if self._in_fp32.intersection(outs) else self._dtype

        def call(_: Inputs, x: Tensor) -> Values:
            y = forms.linear(x, matrix, bias, dtype, gated=step.gated is not None)
            return dict(zip(outs, y.split(widths, 1), strict=True))

        return call

    def _attention(self, node: Attention) -> Call:
        forms, frequencies = self._forms, self._tensor(node.rope.frequencies)
        layer = self._pages(node, 2, node.kv_heads, PAGE, node.head_size)

        def call(inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Values:
            pages = layer()
            q = forms.rope_and_cache(q, k, v, frequencies, node.rope.gain, pages, inputs)
            return {node.out: forms.attention(q, pages, node.scale, inputs)}

        return call

    def _latent_attention(self, node: LatentAttention, loader: Loader) -> Call:
        """Each head's query goes into the latents' space, and what it finds comes back out."""
        forms, frequencies, latent = self._forms, self._tensor(node.rope.frequencies), node.latent
        layer, weight = self._pages(node, PAGE, node.cached), loader.vector(node.norm)
        # In floats, as its keys' half is used transposed, across any blocks.
        up = loader.matrix(Stack((node.up,), self._floats)).data.view(node.heads, -1, latent.rank)
        keys, values = up.split([latent.plain_size, latent.value_size], 1)

        def call(inputs: Inputs, q: Tensor, kv: Tensor) -> Values:
            pages, heads = layer(), q.unflatten(1, (node.heads, -1))
            plain, rotary = heads.split([latent.plain_size, latent.rotary_size], 2)
            rotary = forms.latent_rope_and_cache(
                rotary, kv, weight, frequencies, node, pages, inputs
            )
            found = forms.latent_attention(
                _by_head(plain, keys), rotary, pages, latent.scale, inputs
            )
            return {node.out: _by_head(found, values.mT).flatten(1)}

        return call

    def _experts(self, node: Experts, loader: Loader) -> Call:
        forms, bias = self._forms, loader.vector(node.bias)
        router = loader.matrix(Stack((node.router,), FP32))
        gate_up = loader.experts([(expert.gate, expert.up) for expert in node.experts])
        down = loader.experts([(expert.down,) for expert in node.experts])

        held, wires = len(node.experts), node.wires

        def for_guests(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            return forms.experts(x, chosen, weights, gate_up, down, torch.zeros_like(x))

        def call(inputs: Inputs, x: Tensor, shared: Tensor) -> Values:
            scores = forms.linear(x.float(), router, None, torch.float32)
            # Rows are left out only of a batch that has no padding.
            positions = inputs.positions if inputs.wanted is None else None
            chosen, weights = forms.route(scores, bias, node.routing, positions)
            if wires:
                routed = exchange(x, chosen, weights, held, for_guests, wires, self._wire)
                return {node.out: (shared + routed).to(x.dtype)}
            if held < node.routing.experts:
                own = chosen - node.first
                chosen = torch.where((own >= 0) & (own < held), own, -1)
            return {node.out: forms.experts(x, chosen, weights, gate_up, down, shared)}

        if wires:
            x = bias.new_empty((0, node.out.width), dtype=self._dtype)
            weights = bias.new_empty((0, node.routing.chosen))
            idle = partial(exchange, x, weights.int(), weights, held, for_guests, wires, self._wire)
            self._assists.append(idle)
        return call

    def _pages(self, node: Cached, *shape: int) -> Callable[[], Tensor]:
        return self.cache.add_layer(self._fp8 if node.fp8 else self._cached, *shape)


def _keep_states(inputs: Inputs, x: Tensor) -> Values:
    inputs.states.copy_(x)
    return {}


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[row, head, in] times [head, in, out]. The BLAS takes the strides, so nothing is copied."""
    out = x.new_empty((*x.shape[:2], matrices.shape[2]))
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
