"""From a prompt and the user's settings to a request that the engine can take."""

import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from finback.chat.prompt import Prompt, PromptBuilder
from finback.engine.request import Beams, Request
from finback.errors import InputError, PromptTooLongError
from finback.generation.generation import Generation, SingleGeneration
from finback.generation.steering import Rules, Steering
from finback.generation.votes import MajorityVote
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
_VOTING_TEMPERATURE = 0.6  # for a model that would else be greedy


def default_sampling(prompter: PromptBuilder, own: SamplingParams) -> SamplingParams:
    """What a model's files say, and else what is usual in its chat format.

    Greedy thoughts loop, and the makers of thinking models all warn against them. So such a model
    samples even if its files say not to, as converters write when they know no better.
    """
    usual, given = prompter.format.sampling, _given(own)
    if not prompter.reasons or (own.num_beams or 1) > 1:
        return replace(usual, **given)
    if own.temperature == 0 or own.do_sample is False or own.top_k == 1:
        given = {key: value for key, value in given.items() if key not in _RANDOMNESS}
    return replace(usual if usual.temperature else _THINKING, **given)


def _given(params: SamplingParams) -> dict[str, Any]:
    return {
        key: value for key in _SAMPLING + _SEARCH if (value := getattr(params, key)) is not None
    }


def _asks_to_sample(params: SamplingParams) -> bool:
    return bool(params.temperature if params.do_sample is None else params.do_sample)


class RequestBuilder:
    def __init__(
        self,
        prompter: PromptBuilder,
        defaults: SamplingParams,
        end_tokens: Sequence[int],
        vocab_size: int,
        context: int,
    ) -> None:
        self._tokenizer, self._vocab_size, self._context = prompter.tokenizer, vocab_size, context
        self._end_tokens = [
            token for token in prompter.end_tokens(end_tokens) if token < vocab_size
        ]
        self.steering = Steering(prompter, vocab_size, self._end_tokens)
        self._warned, self._most_read = False, prompter.most or context
        self._defaults = _given(default_sampling(prompter, defaults))
        self._stop, self._max_tokens = defaults.stop, defaults.max_tokens

    def sampling(self, params: SamplingParams) -> Sampling:
        """The user's settings, else the model's. With neither, only a thinking model samples."""
        return self._sampling(params, self._merged(params))

    def generation(self, prompt: Prompt, params: SamplingParams) -> Generation:
        return self.generations(prompt, params, 1)[0]

    def generations(
        self, prompt: Prompt, params: SamplingParams, count: int, *, prompt_only: bool = False
    ) -> Sequence[Generation]:
        """So many replies, with seeds in a row. The first computes and scores the prompt. With
        `prompt_only` that is all, and they stay empty."""
        if self._stop and params.stop is None and not params.formats:
            params = replace(params, stop=self._stop)
        if self._max_tokens and params.max_tokens is None:
            params = replace(params, max_tokens=self._max_tokens)
        keep = params.truncate_prompt_tokens
        if keep and len(prompt.tokens) > keep:
            length = self._length(prompt.tokens)
            log.warning("The prompt was cut from %s tokens to its last %d.", length, keep)
            prompt = replace(prompt, tokens=prompt.tokens[-keep:])
        params = self._for_votes(params) if params.votes > 1 else params
        usual, rules = self.request(prompt, params), self.steering.rules(prompt, params)
        if prompt_only:
            usual.max_tokens, usual.beams = 0, None
        # A vote's seeds lie far apart, since the choices of one request take those next to it.
        seeds = (
            usual.sampling.seed + i + (v << 32) for i in range(count) for v in range(params.votes)
        )
        first, *others = made = [
            self._generation(usual.with_seed(seed % 2**64), prompt, params, rules) for seed in seeds
        ]
        for follower in others:
            follower.requests[0].follow(first.requests[0])
            follower.prompt_logprobs = first.prompt_logprobs
        if params.votes == 1:
            return made
        groups = (made[start : start + params.votes] for start in range(0, len(made), params.votes))
        return [MajorityVote(voters) for voters in groups]

    def beam_width(self, asked: int | None) -> int:
        return max(1, asked or self._defaults.get("num_beams", 1))

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        limit = min(params.max_length or self._context, self._context)
        self._check_length(prompt.tokens, limit, limit - 1)
        room, merged = limit - len(prompt.tokens), self._merged(params)
        if params.min_tokens:
            least = len(prompt.tokens) + params.min_tokens
            merged["min_length"] = max(least, merged.get("min_length", 0))
        stop_tokens = set(self.token_ids(params.stop_token_ids or (), "stop_token_ids"))
        return Request(
            self.token_ids(prompt.tokens, "The prompt"),
            self._sampling(params, merged),
            max_tokens=min(params.max_tokens or room, room),
            stop_tokens=stop_tokens if params.ignore_eos else stop_tokens.union(self._end_tokens),
            score_prompt=params.prompt_logprobs is not None,
            beams=self._beams(params, merged),
            salt=params.cache_salt or "",
        )

    def scoring(self, token_ids: Iterable[int]) -> Request:
        tokens = self.token_ids(token_ids, "The prompt")
        self._check_length(tokens, self._context, self._context)
        request = Request(tokens, Sampling(), max_tokens=0, score_prompt=True)
        request.keep_logits = True
        return request

    def raw_prompt(self, prompt: str | Iterable[int]) -> Prompt:
        if isinstance(prompt, str):
            return Prompt(self._tokenizer.encode_prompt(prompt, self._most_read))
        return Prompt(self.token_ids(prompt, "A prompt that is not text"))

    def token_ids(self, tokens: Iterable[Any], what: str) -> list[int]:
        if isinstance(tokens, str) or not isinstance(tokens, Iterable):
            raise InputError(f"{what} must be a list of token ids, not {tokens!r:.60}.")
        tokens = list(tokens)
        for token in tokens:
            is_integer = type(token) is int or isinstance(token, Integral)
            if not (is_integer and 0 <= int(token) < self._vocab_size):
                raise InputError(
                    f"{what} holds {token!r:.60}, but ids run from 0 to {self._vocab_size - 1}.",
                    what if what.isidentifier() else None,
                )
        return [int(token) for token in tokens]

    def _for_votes(self, params: SamplingParams) -> SamplingParams:
        if self.beam_width(params.num_beams) > 1:
            raise InputError("Beam search finds the same reply each time. Drop votes or num_beams.")
        if self.sampling(params).temperature:
            return params
        if params.temperature == 0 or params.do_sample is False:
            raise InputError("votes need a temperature above 0, or all would be the same.", "votes")
        return replace(params, temperature=_VOTING_TEMPERATURE)

    def _generation(
        self, request: Request, prompt: Prompt, params: SamplingParams, rules: Rules
    ) -> SingleGeneration:
        room, steering = self._context - len(prompt.tokens), self.steering
        new_guide = partial(steering.guide, request, prompt, params, room=room, rules=rules)
        return SingleGeneration(
            request, prompt, params, partial(steering.parser, prompt, params), new_guide
        )

    def _merged(self, params: SamplingParams) -> dict[str, Any]:
        merged = self._defaults | _given(params)
        if _asks_to_sample(params):
            merged["do_sample"] = True
        return merged

    def _sampling(self, params: SamplingParams, merged: Mapping[str, Any]) -> Sampling:
        chosen = {key: merged[key] for key in _SAMPLING if key in merged}
        if merged.get("do_sample") is False:
            chosen["temperature"] = 0
        elif merged.get("do_sample") and params.temperature is None:
            chosen["temperature"] = chosen.get("temperature") or 1.0
        chosen["top_k"] = min(max(chosen.get("top_k", 0), 0), self._vocab_size)
        bias = params.logit_bias or {}
        return Sampling(
            **chosen,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=tuple(zip(self.token_ids(bias, "logit_bias"), bias.values(), strict=True)),
            seed=secrets.randbits(64) if "seed" not in merged else int(merged["seed"]) % 2**64,
            logprobs=params.prompt_logprobs if params.logprobs is None else params.logprobs,
        )

    def _beams(self, params: SamplingParams, merged: Mapping[str, Any]) -> Beams | None:
        width, returns = merged.get("num_beams", 1), merged.get("num_return_sequences", 1)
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

    def _length(self, tokens: Sequence[int]) -> str:
        return str(len(tokens)) if len(tokens) <= self._most_read else f"over {self._most_read}"

    def _check_length(self, tokens: Sequence[int], context: int, most: int) -> None:
        if not tokens:
            raise InputError("The prompt is empty. Give it at least one token.")
        if len(tokens) > most:
            # Clients such as LiteLLM know the error by OpenAI's opening words.
            length = self._length(tokens)
            error = PromptTooLongError(
                f"This model's maximum context length is {context} tokens. The prompt has {length} "
                f"tokens, but the context of {context} has room for {most}. Shorten it, or keep "
                "its end with truncate_prompt_tokens."
            )
            error.length, error.most = len(tokens), most
            raise error
