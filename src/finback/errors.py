"""Errors whose message is meant for the user: each names the cause and the next step."""

import re
from collections.abc import Mapping, Sequence
from typing import Any


class FinbackError(Exception):
    """Something outside the user's input went wrong. The command line exits 1."""


class InputError(FinbackError, ValueError):
    """A model, prompt or option cannot be used. The command line exits 2."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the option or field at fault


class PromptTooLongError(InputError):
    """The prompt leaves no room in the context. Clients that trim their history look for this."""

    length = limit = 0  # tokens, where they are known


class ClosedError(FinbackError):
    def __init__(self, message: str = "The model has been closed. Open it again.") -> None:
        super().__init__(message)


def first_problem(errors: Sequence[Mapping[str, Any]]) -> tuple[tuple[str | int, ...], str]:
    """Returns the path of the first bad field in pydantic's errors, and what is wrong with it."""
    # Of the types that a field may have, the one that matched furthest says most.
    own = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    best = max(own, key=lambda error: (len(error["loc"]), not error["type"].endswith("_type")))
    problem = {
        "missing": "is missing",
        "model_type": "should be an object",
        "string_unicode": "should be valid Unicode",
        "value_error": str(best.get("ctx", {}).get("error")),
    }.get(best["type"])
    return best["loc"], problem or re.sub(r"\A\w+ (?=should)| after validation.*", "", best["msg"])
