"""From a graph to a list of calls on tensors."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor

from finback.models.footprint import kv_bytes
from finback.models.graph import Attention, Embed, Graph, Norm, SwiGLU, Value
from finback.models.precision import main_encoding
from finback.quant.encoding import BF16
from finback.runners.torch.device import Device
from finback.runners.torch.fusion import AddNorm, Narrow, Product, Stack, Step, fuse, reads
from finback.runners.torch.inputs import PAGE, Inputs
from finback.runners.torch.weights import Loader

Values: TypeAlias = dict[Value, Tensor]
Call: TypeAlias = Callable[..., Values]  # takes the inputs and what a step reads; gives its writes


class Cache:
    """The pages of all layers. Those of one shape share a tensor, so a page is copied at once."""

    def __init__(self, dtype: torch.dtype, place: torch.device) -> None:
        self._dtype, self._place = dtype, place
        self._layers: dict[tuple[int, ...], int] = {}
        self.pools: dict[tuple[int, ...], Tensor] = {}  # [layer, page, ...], by a page's shape

    def add_layer(self, *page: int) -> Callable[[], Tensor]:
        index = self._layers.get(page, 0)
        self._layers[page] = index + 1
        return lambda: self.pools[page][index]

    def allocate(self, pages: int) -> None:
        """Not zeroed: nothing reads a position before it is written."""
        self.pools.clear()
        for page, layers in self._layers.items():
            shape = (layers, pages, *page)
            self.pools[page] = torch.empty(shape, dtype=self._dtype, device=self._place)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            for pool in self.pools.values():
                pool[:, target] = pool[:, source]


class Program:
    """A forward pass. With kernels it never waits for the device, so it can be captured."""

    def __init__(self, graph: Graph, loader: Loader, device: Device) -> None:
        narrow = torch.bfloat16 if main_encoding(graph) == BF16 else torch.float16
        narrow = torch.float32 if kv_bytes(graph) == 4 else narrow
        if device.is_gpu or device.kernels:
            self._dtype, cached = narrow, narrow
        else:  # a CPU is fastest in fp32, and caches as the native runner does
            self._dtype, cached = torch.float32, narrow if narrow.itemsize == 4 else torch.float16
        self.cache = Cache(cached, device.place)
        self.logits = graph.outputs["logits"]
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

    def _lower(self, step: Step, loader: Loader) -> Call:
        forms, dtype = self._forms, self._dtype
        match step:
            case Embed(out, _, param):
                table = loader.matrix(Stack((param,), param.encoding))
                return lambda inputs: {out: forms.embed(table, inputs)}
            case Norm(out, _, param, epsilon):
                weight = loader.vector(param)
                return lambda _, x: {out: forms.norm(x, None, weight, epsilon, dtype)[1]}
            case AddNorm(add, Norm(out, _, param, epsilon)):
                weight, outs = loader.vector(param), (add.out, out)
                return lambda _, x, branch: dict(
                    zip(outs, forms.norm(x, branch, weight, epsilon, dtype), strict=True)
                )
            case SwiGLU(out):
                return lambda _, gate, up: {out: forms.swiglu(gate, up)}
            case Product():
                return self._product(step, loader)
            case Attention():
                return self._attention(step)
        raise NotImplementedError(f"The torch runner has no form for {type(step).__name__}")

    def _product(self, step: Product, loader: Loader) -> Call:
        forms, matrix = self._forms, loader.matrix(step.stack)
        bias = loader.biases(step.stack, [linear.bias for linear in step.linears])
        outs = [step.gated] if step.gated else [linear.out for linear in step.linears]
        widths = [out.width for out in outs]
        dtype = torch.float32 if self.logits in outs else self._dtype

        def call(_: Inputs, x: Tensor) -> Values:
            y = forms.linear(x, matrix, bias, dtype, gated=step.gated is not None)
            return dict(zip(outs, y.split(widths, 1), strict=True))

        return call

    def _attention(self, node: Attention) -> Call:
        forms, frequencies = self._forms, self._tensor(node.rope.frequencies)
        layer = self.cache.add_layer(2, node.kv_heads, PAGE, node.head_size)

        def call(inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Values:
            pages = layer()
            q = forms.rope_and_cache(q, k, v, frequencies, node.rope.gain, pages, inputs)
            return {node.out: forms.attention(q, pages, node.scale, inputs)}

        return call
