"""Measures quantisation loss, by comparing a model with its unquantised self on one text."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finback import progress
from finback.api import LLM
from finback.bench import SAMPLE
from finback.errors import InputError
from finback.hub.locate import open_checkpoint
from finback.loading.model import Model
from finback.options import ModelOptions
from finback.quant.encoding import Floats

_ROWS = 32  # scored at a time, in fp64


@dataclass(frozen=True)
class Scores:
    tokens: int
    mean_kl: float
    same_top_token: float
    perplexity: float
    reference_perplexity: float


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    reference_precision: str
    size: int  # bytes of the weights that each token reads
    reference_size: int
    scores: Scores


def measure_quality(
    llm: LLM, data: str | os.PathLike[str] | None, tokens: int, beside: str | None = None
) -> Report:
    """Measures quantisation loss by comparing a model's logits with a reference model's.

    The reference is `beside` if that is given, and otherwise the same model unquantised.
    """
    model = llm.model
    windows = model.read_windows(data or SAMPLE, tokens)
    if model.checkpoint.precision and not beside:
        raise InputError(
            f"{model.checkpoint.name} has no unquantised self to compare with. Name its source "
            "with --reference."
        )
    names = ("threads", "load_format", "device", "lora", *(() if beside else ("revision",)))
    same = {name: getattr(model.options, name) for name in names}
    source = (
        Model(open_checkpoint(beside, ModelOptions(**same)), ModelOptions()) if beside else model
    )
    if beside and not source.tokenizer.same_tokens(model.tokenizer):
        raise InputError(
            f"{beside} has another tokenizer than {model.checkpoint.name}. Name its source."
        )
    if not source.checkpoint.precision:
        shapes, mtp = source.config.graph().shapes, source.config.mtp_modules
        same["precision"] = source.checkpoint.weights(shapes, mtp).widest_float.precision
    # The reference is loaded first, with a KV cache of one window, since the other model takes the
    # rest of a GPU's memory.
    same |= {"max_num_seqs": 1, "max_model_len": max(2, *map(len, windows))}
    vocabulary = min(model.vocabulary, source.vocabulary)
    with LLM(beside or llm.name, lazy=True, **same) as reference:
        reference.load()
        llm.load()
        with progress.track("Scoring", sum(map(len, windows)), unit="tokens") as advance:

            def scored(window: Sequence[int]) -> tuple[Sequence[int], Floats, Floats]:
                exact, rough = reference.logits(window), llm.logits(window)
                advance(len(window))
                return window, exact[:, :vocabulary], rough[:, :vocabulary]

            scores = score(map(scored, windows))
    size, exact_size = (each.plan.size.weights for each in (llm, reference))
    return Report(
        model.checkpoint.name,
        llm.plan.precision,
        reference.plan.precision,
        size,
        exact_size,
        scores,
    )


def score(windows: Iterable[tuple[Sequence[int], Floats, Floats]]) -> Scores:
    """Computes the scores from each window's tokens, reference logits and quantised logits."""
    positions = predicted = agreed = 0
    divergence = exact_loss = rough_loss = 0.0
    for tokens, exact, rough in windows:
        for start in range(0, len(tokens), _ROWS):
            p, q = (_log_softmax(logits[start : start + _ROWS]) for logits in (exact, rough))
            following = list(tokens[start + 1 : start + 1 + _ROWS])
            positions, predicted = positions + len(p), predicted + len(following)
            divergence += float((np.exp(p) * (p - q)).sum())
            agreed += int((p.argmax(1) == q.argmax(1)).sum())
            exact_loss -= float(p[range(len(following)), following].sum())
            rough_loss -= float(q[range(len(following)), following].sum())
    perplexities = (math.exp(loss / predicted) for loss in (rough_loss, exact_loss))
    return Scores(positions, divergence / positions, agreed / positions, *perplexities)


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
