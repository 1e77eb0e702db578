"""A model's weights, ready to be read in the encodings that its recipe gives them."""

import hashlib
import logging
from dataclasses import replace
from functools import partial

import numpy as np

from finback import machine
from finback.checkpoint.base import Weights
from finback.checkpoint.cache import CacheFile
from finback.llm.model import Model
from finback.models.graph import Graph
from finback.models.precision import Recipe
from finback.quant.rtn import rtn

log = logging.getLogger(__name__)


def prepared_weights(model: Model, graph: Graph, opened: Weights | None = None) -> Weights:
    """Downloads them if need be, and for GPTQ calibrates them unless that has been done."""
    options, recipe = model.options, model.recipe or Recipe()
    given = options.calibration and model.read_windows(
        options.calibration, options.calibration_tokens
    )
    weights = opened or model.checkpoint.weights(graph.shapes)
    if recipe.quantizer == "rtn":
        return replace(weights, quantize=rtn)
    if recipe.quantizer == "search" and not machine.has_core():
        if any(param.encoding.quantized for node in graph.nodes for param in node.params):
            log.warning("The C++ core is not built, so weights are rounded with no search.")
        rounded = partial(rtn, float_type=np.float16)
        return replace(weights, quantize=rounded, fingerprint=f"{weights.fingerprint} rounded")
    if recipe.quantizer != "gptq":
        return weights

    from finback.calibrate.calibrated import calibrated_weights
    from finback.llm.calibration_text import own_text

    if given and (count := sum(map(len, given))) < min(2048, options.calibration_tokens):
        log.warning("The calibration text has only %d tokens; some thousands do better.", count)
    own = (options.calibration_tokens, model.prompter.source)
    return calibrated_weights(
        CacheFile(model.checkpoint.name, f"{recipe}-codes"),
        graph,
        recipe.encoding,
        weights,
        (lambda: given) if given else partial(own_text, model),
        hashlib.sha256(repr(given or own).encode()).hexdigest(),
        model.threads,
    )
