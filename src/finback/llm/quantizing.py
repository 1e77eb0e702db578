"""A model's weights, ready to be read in the encodings that its recipe gives them."""

import hashlib
import itertools
import logging
from dataclasses import replace
from functools import partial

import numpy as np

from finback import machine, progress
from finback.checkpoint.base import Weights
from finback.checkpoint.cache import CacheFile
from finback.engine.engine import Engine
from finback.errors import FinbackError, InputError
from finback.llm.model import Model
from finback.llm.requests import RequestMaker
from finback.llm.stream import Stream
from finback.models.graph import Graph
from finback.models.precision import Recipe
from finback.params import LoadOptions, SamplingParams
from finback.quant.rtn import rtn
from finback.text.corpus import WINDOW
from finback.text.prompt import Prompt

log = logging.getLogger(__name__)

# What the model is asked when it writes its own calibration text: a little of everything.
_QUESTIONS = (
    "A tank fills in 6 hours and drains in 9. How long does it take to fill with the drain open?",
    "Write a Python function that merges overlapping intervals, and explain it.",
    "Why did the Western Roman Empire fall?",
    "Write a short story about a lighthouse keeper's last night on duty.",
    "Prove that there are infinitely many primes of the form 4k + 3.",
    "How does a vaccine teach the immune system?",
    "请解释一下什么是通货膨胀，以及它对普通家庭的影响。",  # noqa: RUF001
    "Draft a polite email that asks a landlord to mend the heating.",
    "Find the minimum of f(x) = x^3 - 6x^2 + 9x + 1 on [0, 4].",
    "My SQL query that joins three tables is slow. How do I find out why?",
    "Plan three days in Lisbon for a family with two children.",
    "Is it ever right to break a promise? Argue both sides.",
    "Two dice are thrown. Given that the sum is even, how likely is it to exceed 7?",
    "Explique la différence entre la météo et le climat.",
    "Implement a thread-safe queue in C++, and describe it in JSON.",
    "A 2 kg block slides down a 30 degree slope with friction 0.2. Find its acceleration.",
)
_STREAMS = 16


def prepared_weights(model: Model, graph: Graph) -> Weights:
    """Downloads them if need be, and for GPTQ calibrates them unless that has been done."""
    options, recipe = model.options, model.recipe or Recipe()
    given = options.calibration and model.read_windows(
        options.calibration, options.calibration_tokens
    )
    weights = model.checkpoint.weights(graph.shapes)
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

    if given and (count := sum(map(len, given))) < min(2048, options.calibration_tokens):
        log.warning("The calibration text has only %d tokens; some thousands do better.", count)
    own = (options.calibration_tokens, model.prompter.source)
    return calibrated_weights(
        CacheFile(model.checkpoint.name, f"{recipe}-codes"),
        graph,
        recipe.encoding,
        weights,
        (lambda: given) if given else partial(_own_text, model),
        hashlib.sha256(repr(given or own).encode()).hexdigest(),
        model.threads,
    )


def _own_text(model: Model) -> list[list[int]]:
    """Questions and the model's replies, sampled at temperature 1 from its plain int4 form."""
    from finback.llm.on_native import deploy

    wanted, window = model.options.calibration_tokens, min(WINDOW, model.context)
    options = LoadOptions(threads=model.threads, max_model_len=window, max_num_seqs=_STREAMS)
    try:
        deployment = deploy(model, Recipe(), options)
    except FinbackError as error:
        raise InputError(f"{error} With --calibration FILE it need not be loaded whole.") from None
    started = deployment.start(lambda graph: model.checkpoint.weights(graph.shapes), None)
    engine = Engine(started.runner, started.scheduler)
    maker = RequestMaker(model.tokenizer, model.checkpoint.generation, model.vocabulary, window)
    questions, text, left = enumerate(itertools.cycle(_QUESTIONS)), [], wanted
    try:
        with progress.track("Writing calibration text", wanted, unit="tokens") as advance:
            while left > 0:
                transcripts = []
                for seed, question in itertools.islice(questions, _STREAMS):
                    tokens = _prompt(model, question)[-(window // 2) :]
                    length = max(1, max(-(-left // _STREAMS), window // 4) - len(tokens))
                    params = SamplingParams(temperature=1, top_p=0.98, seed=seed, max_tokens=length)
                    transcripts.append(maker.generation(Prompt(tokens), params))
                streams = [Stream(transcript, engine.cancel) for transcript in transcripts]
                engine.submit(transcript.request for transcript in transcripts)
                for stream, transcript in zip(streams, transcripts, strict=True):
                    stream.result()
                    if sequence := list(transcript.request.tokens)[:left]:
                        text.append(sequence)
                        left -= len(sequence)
                        advance(len(sequence))
    finally:
        engine.close()
    return text


def _prompt(model: Model, question: str) -> list[int]:
    if model.prompter.source is None:
        return model.tokenizer.encode_prompt(question + "\n")
    return model.prompter.prompt(question).tokens
