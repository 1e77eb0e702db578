"""Weights quantised by GPTQ. They take minutes to make, so they are kept on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from finback.calibrate import sections
from finback.checkpoint.base import Weights
from finback.checkpoint.cache import CacheFile
from finback.checkpoint.tensor_file import StoredTensor, read_header
from finback.errors import InputError
from finback.models.graph import Graph, Linear, Param
from finback.quant.encoding import (
    FP32,
    Blocks,
    Bytes,
    Encoding,
    pack_codes,
    to_floats,
    unpack_codes,
)
from finback.quant.gptq import Statistics, gptq

Sequences = Sequence[Sequence[int]]


@dataclass(frozen=True)
class CalibratedWeight:
    """A stored row holds, for each block, its packed codes, an fp16 scale and a zero point."""

    stored: StoredTensor
    shape: tuple[int, ...]
    encoding: Encoding

    def rows(self, start: int, stop: int) -> Blocks:
        data = self.stored.bytes(start, stop).reshape(stop - start, *self.stored.shape[1:])
        codes = unpack_codes(data[..., :-3], self.encoding.bits)
        scales = data[..., -3:-1].view(np.float16)[..., 0].astype(np.float32)
        return Blocks(self.encoding, codes, scales, data[..., -1], self.shape[1])


def calibrated_weights(
    file: CacheFile,
    graph: Graph,
    encoding: Encoding,
    weights: Weights,
    text: Callable[[], Sequences],
    text_identity: str,
    threads: int,
) -> Weights:
    """`weights`, with GPTQ's in place of those that the graph's layers want in `encoding`."""
    targets = [
        node.weight
        for section in sections.sections(graph)
        for node in section.of_kind(Linear)
        if node.weight.encoding == encoding
    ]
    shapes = {
        p.name: (
            p.shape[0],
            -(-p.shape[1] // encoding.block),
            encoding.block * encoding.bits // 8 + 3,
        )
        for p in targets
    }
    source = f"{weights.fingerprint} calibrated on {text_identity}"
    path = file.ensure(
        source, shapes, lambda: _quantize(graph, targets, weights, text(), threads), "Calibrating"
    )
    stored = read_header(path)[0]
    better = {p.name: CalibratedWeight(stored[p.name], p.shape, encoding) for p in targets}
    return replace(weights, tensors={**weights.tensors, **better}, fingerprint=source)


def _quantize(
    graph: Graph, targets: Sequence[Param], weights: Weights, text: Sequences, threads: int
) -> Iterator[Bytes]:
    """Only one block's weights and inputs are in memory at a time."""
    lengths = [len(sequence) for sequence in text]
    x = sections.embed(graph, weights, [token for sequence in text for token in sequence])
    with threadpool_limits(threads):
        for section in sections.sections(graph):
            outputs = sections.run(section, weights, x, lengths, threads)
            x = outputs.pop(section.outputs["result"])
            if not np.isfinite(x).all():
                raise InputError("The model's activations are not finite: its weights are damaged.")
            statistics = {value: Statistics.of(outputs.pop(value)) for value in list(outputs)}
            for node in section.of_kind(Linear):
                if (param := node.weight) in targets:
                    exact = to_floats(weights.read(param.name, FP32, 0, param.shape[0]))
                    yield _stored(gptq(exact, param.encoding, statistics[node.inputs[0]]))
            del statistics


def _stored(blocks: Blocks) -> Bytes:
    scales = blocks.scales.astype(np.float16)[..., None].view(np.uint8)
    codes = pack_codes(blocks.codes, blocks.encoding.bits)
    return np.concatenate([codes, scales, blocks.zeros[..., None]], axis=2)
