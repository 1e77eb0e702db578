"""/set and /think, in Finback's words and in Ollama's."""

import json
from dataclasses import fields, replace
from typing import Any, get_args

from finback.errors import InputError
from finback.options import SamplingParams
from finback.options.foreign.llama_cpp import with_own_penalties
from finback.options.sampling import Effort

_OLLAMAS = ("num_predict", "repeat_penalty", "repeat_last_n")
_TEXTS = ("stop", "regex", "cache_salt")
_NO_LIMIT: dict[str, Any] = dict.fromkeys(("think_budget", "think_seconds", "reasoning_effort"))
_SWITCHES = dict.fromkeys(("", "on", "true", "show"), "show") | {"hide": "hide"}
_SWITCHES |= dict.fromkeys(("off", "false", "none"), "off")

NAMES = [f.name for f in fields(SamplingParams) if "tool" not in f.name] + list(_OLLAMAS)
THINKING = ["on", "off", "hide", *get_args(Effort)[1:]]


def with_thinking(params: SamplingParams, word: str) -> SamplingParams:
    change: dict[str, Any]
    if (word := word.lower()) in _SWITCHES:
        limits = {} if word in ("show", "hide") else _NO_LIMIT
        change = limits | {"think": _SWITCHES[word]}
    elif word in THINKING or word.isdecimal():
        limit = {"reasoning_effort": word} if word in THINKING else {"think_budget": int(word[:9])}
        change = _NO_LIMIT | limit | {"think": "show" if params.think == "off" else params.think}
    else:
        raise InputError(f"/think takes a number of tokens, or one of {', '.join(THINKING)}.")
    return replace(params, **change)


def with_setting(params: SamplingParams, name: str, text: str) -> SamplingParams:
    if (name := name.lower().replace("-", "_")) == "num_ctx":
        raise InputError("The context is set at the start, with --max-model-len.")
    if name not in NAMES:
        raise InputError(f"There is no setting {name!r}. After /set, Tab lists them.")
    if not text:
        raise InputError(f"/set {name} needs a value, or the word default.")
    value: Any
    try:
        value = None if text == "default" else json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if name in _TEXTS and isinstance(value, int | float):
        value = text
    if name in ("num_predict", "seed") and value == -1:
        value = None
    change = with_own_penalties({"max_tokens" if name == "num_predict" else name: value})
    if name == "repeat_penalty" and (value is None or params.penalty_window is not None):
        del change["penalty_window"]
    if name == "repeat_last_n" and value is None:
        change = {"penalty_window": None}
    return replace(params, **change)
