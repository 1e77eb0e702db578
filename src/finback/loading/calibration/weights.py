"""Weights quantised by GPTQ. They take minutes to make, so they are kept on disk."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from finback.errors import InputError
from finback.formats.base import Weights
from finback.formats.cache import CacheFile
from finback.formats.codes import with_codes
from finback.graph.graph import Graph
from finback.graph.ops import Linear, Param
from finback.loading.calibration import sections
from finback.quant.encoding import FP32, Encoding, to_floats
from finback.quant.gptq import Statistics, gptq
from finback.quant.integer import Blocks

Sequences = Sequence[Sequence[int]]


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
    return with_codes(
        file,
        weights,
        {param.name: encoding for param in targets},
        f"{weights.fingerprint} calibrated on {text_identity}",
        lambda: _quantize(graph, targets, weights, text(), threads),
        "Calibrating",
    )


def _quantize(
    graph: Graph, targets: Sequence[Param], weights: Weights, text: Sequences, threads: int
) -> Iterator[Blocks]:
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
                    yield gptq(exact, param.encoding, statistics[node.inputs[0]])
            del statistics
