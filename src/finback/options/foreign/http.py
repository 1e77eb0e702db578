"""Other servers' names and values for a request's options, turned into Finback's."""

from collections.abc import Mapping
from typing import Any, get_args

from finback.errors import InputError
from finback.options.foreign.llama_cpp import with_own_penalties
from finback.options.sampling import Effort

_LENGTHS = ("max_tokens", "max_completion_tokens", "n_predict", "num_predict", "max_new_tokens")
_GRAMMARS = ("guided_grammar", "ebnf", "grammar")
_BUDGETS = (
    "think_budget",
    "thinking_token_budget",
    "thinking_budget",
    "reasoning_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
)
_EFFORTS = get_args(Effort)
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
# Other servers' fields that would change the result, each with its harmless values.
UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
    "echo": (False,),
    "num_return_sequences": (1,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "bad_words": ([],),
    "typical_p": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
} | dict.fromkeys(
    [
        "audio",
        "web_search_options",
        "documents",
        "chat_template",
        "prompt_embeds",
        "prompt_logprobs",
        "allowed_token_ids",
        "logits_processors",
        "structural_tag",
        "lora_path",
    ],
    (),
)


def translated(body: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a request's fields under Finback's names.

    A value of a wrong type is renamed too, and is refused later under its new name.
    """
    body = {key: value for key, value in body.items() if value is not None}
    _set_lowest(body, "max_tokens", [body.pop(name) for name in _LENGTHS if name in body])
    for name in filter(body.__contains__, _GRAMMARS):
        if grammar := body.pop(name):  # llama.cpp's clients send an empty one for none
            body["grammar"] = grammar
    body = with_own_penalties(body)
    if body.get("top_p") == 0:  # top_p 0 leaves only the likeliest token
        body |= {"top_p": 1, "top_k": 1}
    _translate_thinking(body)
    return body


def _translate_thinking(body: dict[str, Any]) -> None:
    """Turns each API's thinking switches into think, think_budget and reasoning_effort."""
    switches = [body.pop("enable_thinking")] if "enable_thinking" in body else []
    shown = [body.pop("include_reasoning")] if "include_reasoning" in body else []
    budgets = [body.pop(name) for name in _BUDGETS if name in body]
    if isinstance(body.get("think"), bool):  # Ollama's
        switches.append(body.pop("think"))
    elif body.get("think") in _EFFORTS:
        body.setdefault("reasoning_effort", body.pop("think"))
    # Anthropic calls the field "thinking". OpenRouter and the Responses API call it "reasoning".
    for given in [body.pop(name) for name in ("thinking", "reasoning") if name in body]:
        if not isinstance(given, dict):
            switches.append(given)
            continue
        given = {key: value for key, value in given.items() if value is not None}
        switches += [given["enabled"]] if "enabled" in given else []
        switches += [_THINKING_TYPES.get(str(given["type"]))] if "type" in given else []
        shown += [False] if given.get("exclude") or given.get("display") == "omitted" else []
        budgets += [given[key] for key in ("budget_tokens", "max_tokens") if key in given]
        if "effort" in given:
            body.setdefault("reasoning_effort", given["effort"])
    _set_lowest(body, "think_budget", budgets)
    if not all(isinstance(switch, bool) for switch in switches + shown):
        raise InputError("A switch for thinking must be true or false.", "think")
    if not all(switches):
        body["think"] = "off"
    elif not all(shown) and body.get("think") != "off":
        body["think"] = "hide"
    elif switches:
        body.setdefault("think", "show")


def _set_lowest(body: dict[str, Any], name: str, limits: list[Any]) -> None:
    """Sets a field to the lowest of several limits, among which -1 and -2 mean no limit."""
    limits = [limit for limit in limits if limit not in (-1, -2)]
    if limits:
        wrong = [limit for limit in limits if not isinstance(limit, int | float)]
        body[name] = wrong[0] if wrong else min(limits)
