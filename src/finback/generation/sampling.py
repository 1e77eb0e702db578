"""Resolves a request's sampling and beam search settings against the model's own defaults."""

import logging
import secrets
from dataclasses import replace
from typing import Any

from finback.chat.prompt import PromptBuilder
from finback.engine.request import Beams
from finback.errors import InputError
from finback.generation.validation import checked_token_ids
from finback.options import SamplingParams
from finback.runners.base import Sampling

log = logging.getLogger(__name__)

_SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "penalty_window",
    "min_length",
    "no_repeat_ngram_size",
)
_SEARCH = (
    "do_sample",
    "seed",
    "num_beams",
    "num_return_sequences",
    "length_penalty",
    "early_stopping",
    "diversity_penalty",
)
_RANDOMNESS = ("temperature", "do_sample", "top_k", "top_p")
_THINKING = SamplingParams(temperature=0.6, top_p=0.95)  # DeepSeek's and Qwen's advice
_VOTING_TEMPERATURE = 0.6  # for a model that is greedy by default


def default_sampling(prompter: PromptBuilder, own: SamplingParams) -> SamplingParams:
    """Returns a model's default sampling settings.

    The model's own files override what its chat format advises.

    Greedy thoughts loop, and the makers of thinking models all warn against them. So such a model
    samples even if its files say not to, which converters write when they know no better.
    """
    usual, given = prompter.format.sampling, _given(own)
    if not prompter.reasons or (own.num_beams or 1) > 1:
        return replace(usual, **given)
    if own.temperature == 0 or own.do_sample is False or own.top_k == 1:
        given = {key: value for key, value in given.items() if key not in _RANDOMNESS}
    return replace(usual if usual.temperature else _THINKING, **given)


class SamplingResolver:
    """Fills in what a request leaves unset from one model's defaults."""

    def __init__(self, defaults: SamplingParams, vocab_size: int) -> None:
        self._defaults, self._vocab_size = _given(defaults), vocab_size
        self._warned = False

    def sampling(self, params: SamplingParams, prompt_length: int = 0) -> Sampling:
        merged = self._merged(params)
        chosen = {key: merged[key] for key in _SAMPLING if key in merged}
        if merged.get("do_sample") is False:
            chosen["temperature"] = 0
        elif merged.get("do_sample") and params.temperature is None:
            chosen["temperature"] = chosen.get("temperature") or 1.0
        chosen["top_k"] = min(max(chosen.get("top_k", 0), 0), self._vocab_size)
        if params.min_tokens:
            least = prompt_length + params.min_tokens
            chosen["min_length"] = max(least, chosen.get("min_length", 0))
        bias = params.logit_bias or {}
        biased = checked_token_ids(bias, self._vocab_size, "logit_bias")
        return Sampling(
            **chosen,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=tuple(zip(biased, bias.values(), strict=True)),
            seed=secrets.randbits(64) if "seed" not in merged else int(merged["seed"]) % 2**64,
            logprobs=params.prompt_logprobs if params.logprobs is None else params.logprobs,
        )

    def beam_width(self, params: SamplingParams) -> int:
        return max(1, params.num_beams or self._defaults.get("num_beams", 1))

    def beams(self, params: SamplingParams) -> Beams | None:
        merged, width = self._merged(params), self.beam_width(params)
        returns = merged.get("num_return_sequences", 1)
        if merged.get("diversity_penalty") and not self._warned:
            self._warned = True
            log.warning("diversity_penalty has no effect: there are no groups of beams.")
        if returns > width:
            raise InputError(f"num_return_sequences is {returns}, so num_beams must be as many.")
        if width == 1:
            return None
        samples = _asks_to_sample(params) and params.temperature != 0 and params.top_k != 1
        if samples or (params.logprobs, params.prompt_logprobs) != (None, None):
            raise InputError("Beam search does not sample or report logprobs. Drop those options.")
        return Beams(
            width, returns, merged.get("length_penalty", 1.0), merged.get("early_stopping", True)
        )

    def for_votes(self, params: SamplingParams) -> SamplingParams:
        """Returns `params` with a temperature above 0, so that the voters can differ."""
        if self.beam_width(params) > 1:
            raise InputError("Beam search finds the same reply each time. Drop votes or num_beams.")
        if self.sampling(params).temperature:
            return params
        if params.temperature == 0 or params.do_sample is False:
            raise InputError("votes need a temperature above 0, or all would be the same.", "votes")
        return replace(params, temperature=_VOTING_TEMPERATURE)

    def _merged(self, params: SamplingParams) -> dict[str, Any]:
        merged = self._defaults | _given(params)
        if _asks_to_sample(params):
            merged["do_sample"] = True
        return merged


def _given(params: SamplingParams) -> dict[str, Any]:
    return {
        key: value for key in _SAMPLING + _SEARCH if (value := getattr(params, key)) is not None
    }


def _asks_to_sample(params: SamplingParams) -> bool:
    return bool(params.temperature if params.do_sample is None else params.do_sample)
