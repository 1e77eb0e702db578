"""The penalties of llama.cpp and Ollama, which count only the last tokens."""

from collections.abc import Mapping
from typing import Any

USUAL_WINDOW = 64


def with_own_penalties(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns repeat_penalty and repeat_last_n into Finback's options, unless those are given."""
    options, own = dict(given), dict[str, Any]()
    if "repeat_penalty" in options:
        own = {"repetition_penalty": options.pop("repeat_penalty"), "penalty_window": USUAL_WINDOW}
    if (window := options.pop("repeat_last_n", None)) == 0:  # a window of 0 turns the penalties off
        return options | {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    if window is not None:
        own["penalty_window"] = 0 if window == -1 else window
    return own | options
