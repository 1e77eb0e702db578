"""Text for GPTQ to calibrate on, written by the model itself."""

import itertools
from copy import copy

from finback import progress
from finback.engine.engine import Engine
from finback.errors import FinbackError, InputError
from finback.llm import on_native
from finback.llm.model import Model
from finback.llm.requests import RequestMaker
from finback.llm.stream import Stream
from finback.models.precision import Recipe
from finback.params import LoadOptions, SamplingParams
from finback.text.corpus import WINDOW
from finback.text.prompt import Prompt

# A little of everything.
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


def own_text(model: Model) -> list[list[int]]:
    """Questions and the model's replies, sampled at temperature 1 from its plain int4 form."""
    wanted, window = model.options.calibration_tokens, min(WINDOW, model.context)
    options = LoadOptions(precision="int4", max_model_len=window, max_num_seqs=_STREAMS)
    plain = copy(model)
    plain.options, plain.recipe = options, Recipe()
    try:
        deployment = on_native.deploy(plain, options)
    except FinbackError as error:
        raise InputError(f"{error} With --calibration FILE it need not be loaded whole.") from None
    started = deployment.start(None)
    engine = Engine(started.runner, started.scheduler)
    maker = RequestMaker(model, model.vocabulary, window)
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
