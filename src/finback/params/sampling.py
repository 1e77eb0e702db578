"""The options of one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from finback.errors import InputError
from finback.params.rules import (
    FLAG,
    TEXT,
    Options,
    Rule,
    integer,
    list_of,
    number,
    one_of,
    option,
)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Think = Literal["show", "hide", "off"]

_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


_CHOICES = list_of("a list of strings, none of them empty", _is_text, least=1)
_STRINGS = Rule(
    "a string or a list of strings, none of them empty",
    lambda x: all(map(_is_text, x)) if isinstance(x, list | tuple) else _is_text(x),
)
_OBJECTS = list_of("a list of JSON objects", lambda item: isinstance(item, Mapping))
_TOKENS = list_of("a list of token ids", integer(0).holds)
_SCHEMA = Rule(
    "a JSON schema or a pydantic class",
    lambda x: isinstance(x, Mapping) or hasattr(x, "model_json_schema"),
)
_TOOL_CHOICE = Rule("auto, none, required or a function", lambda x: isinstance(x, str | Mapping))
_VARIABLES = Rule(
    "a JSON object that does not set messages, tools or add_generation_prompt",
    lambda x: isinstance(x, Mapping) and not {"messages", "tools", "add_generation_prompt"} & {*x},
)
_BIASES = Rule(
    "a mapping from token ids to numbers from -100 to 100",
    lambda x: (
        isinstance(x, Mapping)
        and all(integer(0).holds(k) and number(-100, 100).holds(v) for k, v in x.items())
    ),
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How a reply is generated. A field left unset takes the model's default.

    Penalties, bias, temperature, top-k, top-p and min-p apply in that order.
    """

    max_tokens: int | None = option(
        integer(1), "The most tokens to generate, thinking included. Default: the context's rest."
    )
    temperature: float | None = option(number(0, 100), "0 always takes the likeliest token.")
    top_k: int | None = option(integer(-1), "Draw from the k likeliest tokens; 0 or -1 is off.")
    top_p: float | None = option(
        number(0, 1, above=True), "Draw from the likeliest tokens that make up this probability."
    )
    min_p: float | None = option(
        number(0, 1), "Drop tokens below this share of the likeliest one's probability."
    )
    repetition_penalty: float | None = option(
        number(0.01, 100), "Above 1, discourages tokens of the prompt and the reply."
    )
    presence_penalty: float = option(
        number(-2, 2), "Taken off the logit of each token already in the reply.", 0.0
    )
    frequency_penalty: float = option(number(-2, 2), "The same, once for each occurrence.", 0.0)
    logit_bias: Mapping[int, float] | None = option(
        _BIASES, 'Added to logits, by token id: {"1234": -100}.'
    )
    logprobs: int | None = option(
        integer(0, 1000), "Report each token's log-probability, and so many of the likeliest."
    )
    prompt_logprobs: int | None = option(
        integer(0, 1000), "The same for the prompt. If both are given, logprobs sets the number."
    )
    seed: int | None = option(integer(), "The same seed gives the same reply.")
    stop: str | Sequence[str] | None = option(_STRINGS, "End the answer before this text.")
    stop_token_ids: Sequence[int] | None = option(_TOKENS, "End the reply at this token.")
    ignore_eos: bool = option(FLAG, "Go on past the model's end marker.", False)
    truncate_prompt_tokens: int | None = option(
        integer(1), "Keep only so many of the prompt's last tokens."
    )
    do_sample: bool | None = option(FLAG, "Off is temperature 0.")
    min_length: int | None = option(
        integer(0), "Allow no end before so many tokens, prompt included."
    )
    max_length: int | None = option(integer(1), "The most tokens, prompt included.")
    no_repeat_ngram_size: int | None = option(
        integer(0), "Let no run of so many tokens come twice."
    )
    num_beams: int | None = option(integer(1, 32), "Above 1, search with so many beams.")
    num_return_sequences: int | None = option(integer(1, 32), "How many of the beams to return.")
    length_penalty: float | None = option(
        number(-10, 10), "A beam scores its log-probability over its length to this power."
    )
    early_stopping: bool | None = option(FLAG, "End the search once enough beams have ended.")
    diversity_penalty: float | None = option(number(-100, 100), "Has no effect, as in GenAI.")
    think: Think = option(
        one_of(Think), "Show the thinking, hide it, or have the model answer without any.", "show"
    )
    think_budget: int | None = option(
        integer(0), "Close the thought by so many tokens, at a sentence's end if one is near."
    )
    think_seconds: float | None = option(number(0, 1e6, above=True), "The same by the clock.")
    reasoning_effort: Effort | None = option(
        one_of(Effort), "A budget by name: 0, 256, 1,024, 4,096, 16,384, 32,768 tokens, or any."
    )
    close_loops: bool = option(
        FLAG, "Close a thought that repeats itself, and end such an answer.", True
    )
    json_schema: Any = option(_SCHEMA, "Hold the answer to this JSON schema; the thought is free.")
    regex: str | None = option(TEXT, "Hold the answer to this regular expression.")
    choice: Sequence[str] | None = option(_CHOICES, "Hold the answer to one of these texts.")
    tools: Sequence[Mapping[str, Any]] | None = option(
        _OBJECTS, "Functions that the model may call, in OpenAI's form."
    )
    tool_choice: str | Mapping[str, Any] | None = option(
        _TOOL_CHOICE, "auto (the default), none, required, or the name of a function."
    )
    parallel_tool_calls: bool = option(FLAG, "Allow several calls in one reply.", True)
    chat_template_kwargs: Mapping[str, Any] | None = option(
        _VARIABLES, 'Variables for the chat template: {"preserve_thinking": true}.'
    )
    add_generation_prompt: bool | None = option(
        FLAG, "Begin a new turn. Default: unless the last message is the assistant's."
    )
    continue_final_message: bool | None = option(
        FLAG, "Go on with the last message. Default: if it is the assistant's."
    )
    cache_salt: str | None = option(
        Rule("text", lambda x: isinstance(x, str)),
        "Share cached prompts only with requests that have the same salt.",
    )
    votes: int = option(
        integer(1, 128), "Sample so many replies, and give the commonest answer.", 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(form is not None for form in (self.json_schema, self.regex, self.choice)) > 1:
            raise InputError("An answer has one form: give json_schema, regex or choice.")
        if self.add_generation_prompt and self.continue_final_message:
            raise InputError("Give add_generation_prompt or continue_final_message, not both.")
        switches = map((self.chat_template_kwargs or {}).get, ("enable_thinking", "thinking"))
        if self.budget == 0 or False in switches:
            object.__setattr__(self, "think", "off")

    @property
    def budget(self) -> int | None:
        """In tokens of thought."""
        named = _BUDGETS.get(self.reasoning_effort or "max")
        return min((n for n in (self.think_budget, named) if n is not None), default=None)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def formats(self) -> bool:
        return (self.json_schema, self.regex, self.choice) != (None, None, None)

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"
