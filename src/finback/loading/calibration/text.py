"""Has a model generate its own calibration text for GPTQ."""

import itertools
from functools import partial

from finback import progress
from finback.chat.prompt import Prompt
from finback.errors import FinbackError, InputError
from finback.generation.inbox import OutputInbox
from finback.loading.corpus import WINDOW
from finback.loading.hardware import detect
from finback.loading.model import Model
from finback.loading.plan import plan
from finback.loading.planned import Planned
from finback.loading.prepare import fitted
from finback.loading.runners import start_engine
from finback.options.loading import LoadOptions
from finback.options.sampling import SamplingParams

# The topics and languages vary, so that calibration favours none.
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


def own_text(model: Model, threads: int) -> list[list[int]]:
    """Returns token sequences of questions and the int4 model's replies at temperature 1."""
    wanted, window = model.options.calibration_tokens, min(WINDOW, model.context)
    options = LoadOptions(
        precision="int4",
        quantizer="search",
        runner="native",
        method="none",
        load_format=model.options.load_format,
        threads=threads,
        max_model_len=window,
        max_num_seqs=_STREAMS,
    )
    try:
        chosen = fitted(model, partial(plan, options=options, hardware=detect(options)))
    except FinbackError as error:
        raise InputError(f"{error} With --calibration FILE it need not be loaded whole.") from None
    engine = start_engine(chosen, Planned.stored_weights, model.tokenizer)
    builder = model.request_builder(window)
    questions, text, left = enumerate(itertools.cycle(_QUESTIONS)), [], wanted
    try:
        with progress.track("Writing calibration text", wanted, unit="tokens") as advance:
            while left > 0:
                requests = []
                for seed, question in itertools.islice(questions, _STREAMS):
                    tokens = _prompt(model, question)[-(window // 2) :]
                    length = max(1, max(-(-left // _STREAMS), window // 4) - len(tokens))
                    params = SamplingParams(temperature=1, top_p=0.98, seed=seed, max_tokens=length)
                    requests.append(builder.request(Prompt(tokens), params))
                inboxes = list(map(OutputInbox, requests))
                engine.submit(requests)
                for inbox, request in zip(inboxes, requests, strict=True):
                    inbox.wait_for_end()
                    if sequence := list(request.tokens)[:left]:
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
