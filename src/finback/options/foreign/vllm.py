"""The flags, JSON and environment variables of vLLM and ATOM."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from finback.errors import InputError

log = logging.getLogger(__name__)

_METHODS = {"deepseek_mtp": "mtp", "draft_model": "draft", "eagle3": "head"}
_SPECULATIVE_KEYS = {
    "method": "method",
    "model": "draft_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "prompt_lookup_min": None,
    "prompt_lookup_max": None,
}
_COMPILES = "nothing is compiled, and GPU graphs are captured unless --enforce-eager is given"

# ATOM's and vLLM's flags that Finback does not need: whether each takes a value, and why it is not
# needed.
_NEEDLESS = {
    "--trust-remote-code": (False, "no code from a model is ever run"),
    "--reasoning-parser": (True, "the reasoning is always split from the answer"),
    "--enable-reasoning": (False, "the reasoning is always split from the answer"),
    "--tool-call-parser": (True, "tool calls are always parsed"),
    "--enable-auto-tool-choice": (False, "tool calls are always parsed"),
    "--enable-chunked-prefill": (False, "prompts always go in chunks"),
    "--no-enable-chunked-prefill": (False, "--max-num-batched-tokens sets the size of a chunk"),
    "--long-prefill-token-threshold": (True, "--max-num-batched-tokens sets the size of a chunk"),
    "--block-size": (True, "each runner has its own size of page"),
    "--disable-log-requests": (False, "prompts are never logged"),
    "--level": (True, _COMPILES),
    "--compilation-config": (True, _COMPILES),
    "--cudagraph-mode": (True, _COMPILES),
    "--cudagraph-capture-sizes": (True, _COMPILES),
}


def serve_arguments(arguments: Sequence[str]) -> list[str]:
    """Drops the vLLM and ATOM flags that Finback does not need, and logs why for each."""
    kept, rest = [], iter(arguments)
    for argument in rest:
        typed, equals, _ = argument.partition("=")
        flag = typed.replace("_", "-")
        if flag == "--load-dummy":
            kept.append("--load-format=dummy")
        elif flag in _NEEDLESS:
            takes_value, why = _NEEDLESS[flag]
            if takes_value and not equals and next(rest, "--").startswith("--"):
                raise InputError(f"{flag} needs a value.")
            log.info("%s has no effect: %s.", flag, why)
        elif not (kept[-1:] == ["--load-format=dummy"] and flag in ("empty", "zero", "xavier")):
            kept.append(argument)
    return kept


def speculative_options(config: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for key, value in config.items():
        if key not in _SPECULATIVE_KEYS:
            known = ", ".join(_SPECULATIVE_KEYS)
            raise InputError(f"speculative_config has {key!r}, but takes only {known}.")
        if name := _SPECULATIVE_KEYS[key]:
            options[name] = _METHODS.get(str(value), value) if name == "method" else value
        else:
            log.info("speculative_config's %s has no effect: matches of any length count.", key)
    return options


def atom_environment() -> dict[str, str | None]:
    return {
        "moe_dispatch": "fp4" if os.environ.get("ATOM_MORI_FP4_DISPATCH") == "1" else None,
        "moe_combine": os.environ.get("ATOM_MORI_COMBINE_QUANT") or None,
    }
