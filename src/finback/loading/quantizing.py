"""Attaches the chosen quantiser (imatrix, GPTQ, search or RTN) to a model's lazy weights."""

import hashlib
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from finback import machine
from finback.formats.base import Checkpoint, Weights
from finback.formats.cache import CacheFile
from finback.graph.graph import Graph
from finback.graph.ops import Attention, Value
from finback.graph.passes.precision import Recipe
from finback.loading.model import Model
from finback.models.registry import read_config
from finback.options.loading import ModelOptions
from finback.quant.rtn import rtn

log = logging.getLogger(__name__)


def with_quantizer(
    stored: Callable[[], Weights],
    checkpoint: Checkpoint,
    options: ModelOptions,
    recipe: Recipe,
    graph: Graph,
    threads: int,
    *,
    rotates: bool = False,
) -> Weights:
    """Returns the `stored` weights, set up to be quantised by the recipe as they are read.

    With `rotates`, the result also holds the tensors of `rotated(graph)`.
    """
    if recipe.calibrates:
        graph = _with_default_rope(graph, checkpoint)

    def weighted(replaced: Collection[Value] = ()) -> Weights:
        from finback.loading.calibration import imatrix, weighting

        weights = stored()
        moments = imatrix.lazy_imatrix(checkpoint, graph, weights, threads)
        fingerprint = f"{weights.fingerprint} weighted by {imatrix.identity()}"
        if rotates:
            weights = weighting.with_rotations(weights, graph, moments, replaced)
        else:
            weights = weighting.with_importance(weights, graph, moments)
        return replace(weights, fingerprint=fingerprint)

    if recipe.quantizer == "imatrix":
        return weighted()
    if recipe.quantizer == "gptq":
        from finback.loading.calibration.gptq import targets_of

        file = CacheFile(checkpoint.cache_name, f"{recipe}{'-rotated' * rotates}-codes")
        source = partial(weighted, targets_of(graph, recipe.encoding)) if rotates else stored
        return _calibrated(file, source, Model(checkpoint, options), graph, threads)
    weights = stored()
    if recipe.quantizer == "rtn":
        return replace(weights, quantize=rtn)
    if machine.has_core():
        return weights
    if any(param.encoding.quantized for node in graph.nodes for param in node.params):
        log.warning("The C++ core is not built, so weights are rounded with no search.")
    rounded = partial(rtn, float_type=np.float16)
    return replace(weights, quantize=rounded, fingerprint=f"{weights.fingerprint} rounded")


def _with_default_rope(graph: Graph, checkpoint: Checkpoint) -> Graph:
    """Returns the graph with the RoPE frequencies of the model's default context length.

    This lets loads with any context length share one calibration.
    """
    if (config := read_config(checkpoint)).default_context == config.context:  # no LongRoPE
        return graph
    ropes = {node.out: node.rope for node in config.graph().of_kind(Attention)}
    return graph.rewritten(
        lambda node: replace(node, rope=ropes[node.out]) if isinstance(node, Attention) else node
    )


def _calibrated(
    codes: CacheFile, stored: Callable[[], Weights], model: Model, graph: Graph, threads: int
) -> Weights:
    """Returns the model's weights quantised by GPTQ, cached in the file `codes`.

    The calibration text is read first, so that a bad file fails before any download.
    """
    from finback.loading.calibration.gptq import calibrated_weights
    from finback.loading.calibration.text import own_text

    file, tokens = model.options.calibration, model.options.calibration_tokens
    given, recipe = file and model.read_windows(file, tokens), Recipe.of(model.options)
    if given and (count := sum(map(len, given))) < min(2048, tokens):
        log.warning("The calibration text has only %d tokens; some thousands do better.", count)
    return calibrated_weights(
        codes,
        graph,
        recipe.encoding,
        stored(),
        (lambda: given) if given else partial(own_text, model, threads),
        hashlib.sha256(repr(given or (tokens, model.prompter.source)).encode()).hexdigest(),
        threads,
    )
