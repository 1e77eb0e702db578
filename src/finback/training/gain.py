"""Measures the speedup from a draft head, on prompts that it was not trained on."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from finback.api.llm import LLM
from finback.chat.messages import Messages
from finback.options import SamplingParams

_MAX_TOKENS = 256


@dataclass
class Speed:
    """A measurement of decoding speed over several replies, which excludes their prefill."""

    replies: int = 0
    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0

    def add(self, llm: LLM, prompt: Messages) -> None:
        """Generates a reply to the prompt, and adds its tokens and time to the totals.

        Each reply has its own cache salt, so that the n-gram drafter cannot learn across replies.
        """
        params = SamplingParams(
            seed=self.replies,
            max_tokens=_MAX_TOKENS,
            reserve_answer=False,
            cache_salt=str(self.replies),
        )
        reply = llm.chat(prompt, params)
        tokens, timings = len(reply.token_ids) - 1, reply.timings
        self.replies += 1
        self.tokens += tokens
        self.steps += tokens - timings.accepted_tokens
        self.seconds += timings.total_time - (timings.time_to_first_token or 0)


def compare(
    openers: Sequence[Callable[[], LLM]], prompts: Sequence[Messages], seconds: float, *, fit: bool
) -> list[Speed]:
    """Times each model on the same prompts, as many as `seconds` allows. If they `fit` in memory
    together, they take turns, so that a change in the machine's speed affects all alike."""
    speeds = [Speed() for _ in openers]
    pairs = list(zip(openers, speeds, strict=True))
    groups = [pairs] if fit else [[pair] for pair in pairs]
    for group in groups:
        with ExitStack() as stack:
            opened = [(stack.enter_context(opener()), speed) for opener, speed in group]
            deadline = time.monotonic() + seconds / len(groups)
            for prompt in prompts:
                for llm, speed in opened:
                    speed.add(llm, prompt)
                if group is groups[0] and time.monotonic() > deadline:
                    break
        prompts = prompts[: speeds[0].replies]
    return speeds
