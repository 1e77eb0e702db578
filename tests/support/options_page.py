"""Generates docs/options.md from the options' declarations."""

import re
from dataclasses import fields
from typing import Literal, get_args, get_origin, get_type_hints

from finback.options import BuildOptions, LoadOptions, ModelOptions, SamplingParams, ServeOptions
from finback.options.training import TrainOptions

INTRODUCTION = """\
# Options

Each option has one name everywhere. `think_budget` is `--think-budget` in the shell, a keyword in
Python, a field in an HTTP request, and a key in a [preset](presets.md). In the shell, a switch that
is on by default is turned off with `--no-`, as in `--no-close-loops`. A sampling option with no
default here takes [the model's own](usage.md#sampling).

This page is generated from `src/finback/options` by `python tests/test_docs.py`.
"""
GROUPS = [
    (
        SamplingParams,
        "The reply",
        "The options below are fields of `SamplingParams` and of a request, and flags of `serve`.",
    ),
    (ModelOptions, "The model", "The options below are keywords of `LLM` and `finback.build`."),
    (LoadOptions, "How it runs", "The options below are keywords of `LLM`."),
    (ServeOptions, "The server", "The options below are flags of `finback serve`."),
    (
        BuildOptions,
        "Building",
        "The options below are flags of `finback build`, and keywords of `finback.build`.",
    ),
    (TrainOptions, "Training a head", "The options below are flags of `finback train-head`."),
]


def choices(hint):
    if get_origin(hint) is Literal:
        return get_args(hint)
    return [choice for inner in get_args(hint) for choice in choices(inner)]


def row(field, hint):
    meaning, _, default = field.metadata["help"].partition(" Default: ")
    default, _, more = default.removesuffix(".").partition(". ")
    if field.default is not None:
        default = f"`{str(field.default).lower()}`"
    if values := choices(hint):
        more += f" One of {', '.join(f'`{value}`' for value in values)}"
    short = f", `{field.metadata['short']}`" if field.metadata["short"] else ""
    meaning = re.sub(
        r"--[\w-]+|\{.*\}|\$\w+", r"`\g<0>`", f"{meaning} {more.strip()}." if more else meaning
    )
    default = re.sub(r"\$\w+", r"`\g<0>`", default)
    return f"| `{field.name}`{short} | {default} | {meaning} |"


def page():
    lines = [INTRODUCTION]
    for group, title, about in GROUPS:
        hints = get_type_hints(group)
        own = [field for field in fields(group) if field.name in group.__annotations__]
        lines += [f"## {title}\n\n{about}\n\n| Option | Default | Meaning |\n|---|---|---|"]
        lines += [*(row(field, hints[field.name]) for field in own), ""]
    return "\n".join(lines)
