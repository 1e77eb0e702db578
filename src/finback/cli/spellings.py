"""Parses the option values that the shell writes as text: lists, JSON and files."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from finback.errors import InputError


def spread(arguments: list[str], lists: Mapping[str, str]) -> list[str]:
    """Rewrites `--flag a b` as `--flag a --flag b`, so that a flag can take several values.

    `lists` maps each such flag to a pattern for its values.
    """
    words: list[str] = []
    flag = ""
    for word in arguments:
        if word.startswith("-"):
            flag = word.partition("=")[0].replace("_", "-")
        elif flag in lists and words[-1].replace("_", "-") != flag:
            flag = flag if re.fullmatch(lists[flag], word) else ""
            words += [flag] if flag else []
        words.append(word)
    return words


def _biases(text: str) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise InputError(f'--logit-bias takes JSON such as {{"1234": -100}}, not {text}.') from None


def _json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} takes JSON: {error}.") from None


def _json_or_file(flag: str, text: str) -> Any:
    from finback.files.text import read_json

    is_json = text.lstrip().startswith(("{", "["))
    return _json(flag, text) if is_json else read_json(Path(text).expanduser())


def _tools(text: str) -> Any:
    """Parses --tools: a list, one tool, or a request or MCP listing that holds tools."""
    given = _json_or_file("--tools", text)
    return given.get("tools", [given]) if isinstance(given, dict) else given


def _text_or_file(text: str) -> str:
    from finback.files.text import read_text

    path = os.path.expanduser(text)  # noqa: PTH111, as Path raises on text that is no name
    return read_text(Path(path)) if os.path.isfile(path) else text  # noqa: PTH113


def _names(given: list[str]) -> list[str]:
    """Parses a list from a repeated flag, from commas, or from JSON as vLLM takes it."""
    names: list[Any] = []
    for text in given:
        try:
            names += json.loads(text) if text.startswith('["') else text.split(",")
        except ValueError:
            raise InputError(f"{text} is not a list. Write it as a,b or in JSON.") from None
    return [name for name in (str(name).strip() for name in names) if name]


# Each option's type on the command line, and its parser.
SPELLINGS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "quant_block_size": (int | None, int),
    "stop": (list[str] | None, list),
    "stop_token_ids": (list[int] | None, list),
    "nodes_to_exclude": (list[str] | None, list),
    "api_key": (list[str] | None, list),
    "served_model_name": (list[str] | None, _names),
    "allowed_hosts": (list[str] | None, _names),
    "allowed_origins": (list[str] | None, _names),
    "genai_overlay": (str | None, partial(_json, "--genai-overlay")),
    "speculative_config": (str | None, partial(_json, "--speculative-config")),
    "choice": (list[str] | None, list),
    "json_schema": (str | None, partial(_json_or_file, "--json-schema")),
    "tools": (str | None, _tools),
    "chat_template_kwargs": (str | None, partial(_json_or_file, "--chat-template-kwargs")),
    "tool_choice": (str | None, str),
    "logit_bias": (str | None, _biases),
    "grammar": (str | None, _text_or_file),
}
