"""Random prompts of exact lengths, and the times at which they arrive."""

import math
from dataclasses import dataclass

import numpy as np

from finback.bench.serving.options import Load
from finback.bench.serving.vocabulary import Vocabulary
from finback.errors import InputError

_ROUNDS = 10


@dataclass(frozen=True)
class Job:
    prompt: str
    input_tokens: int  # by the client's count
    max_tokens: int
    arrival: float  # seconds into the run


async def make_jobs(load: Load, vocabulary: Vocabulary, run: int = 0) -> list[Job]:
    """Makes one run's requests. Runs share their lengths, but not their prompts."""
    sizes, words = np.random.default_rng(load.seed), np.random.default_rng([load.seed, 1 + run])
    inputs, outputs = (
        sizes.integers(max(1, int(most * load.random_range_ratio)), most + 1, load.num_prompts)
        for most in (load.random_input_len, load.random_output_len)
    )
    arrivals = arrival_times(load, sizes)

    frame = len(await vocabulary.encode(vocabulary.as_chat(""))) if load.use_chat_template else 0
    if inputs.min() <= frame:
        raise InputError(f"The chat template alone has {frame} tokens. Raise --random-input-len.")
    ids = np.asarray(vocabulary.ids)
    prefix = words.choice(ids, load.random_prefix_len).tolist()
    # Each prompt gets its own offset, since two that began alike would share their whole KV cache.
    offsets = words.choice(len(ids), load.num_prompts, replace=load.num_prompts > len(ids))

    jobs = []
    for offset, length, output, arrival in zip(offsets, inputs, outputs, arrivals, strict=True):
        tokens = prefix + ids.take(range(offset, offset + length - frame), mode="wrap").tolist()
        prompt = await _spell(tokens, vocabulary, words)
        prompt = vocabulary.as_chat(prompt) if load.use_chat_template else prompt
        jobs.append(Job(prompt, len(await vocabulary.encode(prompt)), int(output), arrival))
    return jobs


def arrival_times(load: Load, random: np.random.Generator) -> list[float]:
    """Returns the requests' arrival times, with gamma-distributed gaps at the given rate."""
    count, mean, shape = load.num_prompts - 1, 1 / load.request_rate, load.burstiness
    gaps = np.full(count, mean) if math.isinf(shape) else random.gamma(shape, mean / shape, count)
    return [0.0, *gaps.cumsum().tolist()]


async def _spell(tokens: list[int], vocabulary: Vocabulary, random: np.random.Generator) -> str:
    """Decodes `tokens` to text, adjusted so that it encodes to the same number of tokens.

    Tokens may merge or split when their text is encoded again. The number of adjustments is
    limited, so the length may still differ.
    """
    length = len(tokens)
    for _ in range(_ROUNDS):
        # A character cut in two would grow back to its whole length in every round.
        text = (await vocabulary.decode(tokens)).rstrip("\ufffd")
        tokens = await vocabulary.encode(text)
        if len(tokens) == length:
            break
        padding = random.integers(len(vocabulary.ids), size=max(0, length - len(tokens)))
        tokens = tokens[:length] + [vocabulary.ids[i] for i in padding]
    return text
