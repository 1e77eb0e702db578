"""A finished reply, with its usage and timings."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from finback.chat.messages import ToolCall
from finback.generation.thought import Ending
from finback.runners.base import Logprobs


@dataclass(frozen=True)
class Vote:
    answer: str | None  # the winning answer, normalised; None if no reply had one
    share: float  # the share of the replies that gave it
    counts: Mapping[str, int]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    completion_tokens: int
    reasoning_tokens: int  # of the completion
    total_tokens: int


@dataclass(frozen=True)
class Timings:
    time_to_first_token: float | None  # seconds
    tokens_per_second: float | None  # from the first token to the last
    total_time: float
    # The number of drafts depends on measured step times, so these two vary from run to run.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    reasoning: str
    text: str
    finish_reason: Literal["stop", "length", "abort", "tool_calls"]
    token_ids: list[int] = field(repr=False)
    usage: Usage
    timings: Timings
    logprobs: list[Logprobs] | None = field(repr=False)
    alternatives: "list[Reply] | None" = None  # the other beams that were asked for, best first
    # One for each prompt token but the first, which nothing predicts.
    prompt_logprobs: list[Logprobs] | None = field(default=None, repr=False)
    thinking_ended: Ending | None = None  # None if there was no thought, or it never closed
    tool_calls: list[ToolCall] = field(default_factory=list)
    vote: Vote | None = None
    parsed: Any = None  # under a schema, the whole answer as data, or as its pydantic class
    error: str | None = None  # why the answer or a call does not have the form that was asked for

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message to append to a chat before its next turn or its tool results."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        message = {"role": "assistant", "content": self.text}
        # Some templates give a model back the thought that led to its calls.
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {**message, **thought, "tool_calls": calls} if calls else message

    def as_json(self) -> dict[str, Any]:
        """Returns the reply as JSON data, without the fields that do not apply."""
        fields = asdict(replace(self, parsed=None, alternatives=None))
        if self.alternatives:
            fields["alternatives"] = [other.as_json() for other in self.alternatives]
        fields["tool_calls"] = fields["tool_calls"] or None
        return {key: value for key, value in fields.items() if value is not None}
