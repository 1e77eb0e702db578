"""What clients send. The sampling fields are made from `SamplingParams`, which also checks them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from finback.errors import InputError
from finback.params import SamplingParams, Think
from finback.server import limits
from finback.server.errors import ApiError

Ids = Annotated[list[int], Field(fail_fast=True)]
Messages = Annotated[list[dict[str, Any]], Field(max_length=limits.MESSAGES, fail_fast=True)]
_Count = Annotated[int, Field(ge=0, le=limits.LOGPROBS)]
_Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]

_BOUNDED = {
    "stop": _Stop | Annotated[list[_Stop], Field(max_length=limits.STOP_STRINGS, fail_fast=True)],
    "stop_token_ids": Annotated[Ids, Field(max_length=limits.TOKEN_LIST)],
    "logit_bias": Annotated[dict[int, float], Field(max_length=limits.TOKEN_LIST, fail_fast=True)],
}
_SPELT_OTHERWISE = ("logprobs", "prompt_logprobs", "num_return_sequences")
_SHARED = [field for field in fields(SamplingParams) if field.name not in _SPELT_OTHERWISE]

# Other servers' fields that would change the result, each with the values that would not.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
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
} | dict.fromkeys(
    [
        "audio",
        "web_search_options",
        "documents",
        "chat_template",
        "prompt_embeds",
        "prompt_logprobs",
        "grammar",
        "allowed_token_ids",
        "logits_processors",
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "json_schema",
        "thinking_token_budget",
    ],
    (),
)

if TYPE_CHECKING:
    _Sampling = BaseModel
else:
    _types = get_type_hints(SamplingParams) | _BOUNDED
    _Sampling = create_model(
        "Sampling",
        **{
            f.name: (_types[f.name] | None, Field(None, description=f.metadata["help"]))
            for f in _SHARED
        },
    )


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(_Sampling):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    best_of: int | None = Field(None, description="Accepted if it equals n.")
    max_completion_tokens: int | None = Field(None, description="The same as max_tokens.")
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def sampling(self) -> dict[str, Any]:
        """The arguments of `SamplingParams` that both routes spell alike."""
        self._refuse_unsupported()
        given = {field.name: getattr(self, field.name) for field in _SHARED}
        lengths = (given["max_tokens"], self.max_completion_tokens)
        given["max_tokens"] = min((n for n in lengths if n is not None), default=None)
        stops = [given["stop"]] if isinstance(given["stop"], str) else given["stop"] or []
        return given | {"stop": [stop for stop in stops if stop]}

    def _refuse_unsupported(self) -> None:
        extra = dict(self.model_extra or {})
        if extra.get("tool_choice") == "none":
            extra.pop("tools", None)
        for name, harmless in _UNSUPPORTED.items():
            if extra.get(name) not in (None, *harmless):
                raise unsupported(name)
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of")


class Thinking(BaseModel):
    type: Literal["enabled", "disabled"]


class ChatBody(Body):
    messages: Messages = Field(examples=[[{"role": "user", "content": "Is 221 prime?"}]])
    logprobs: bool | None = None
    top_logprobs: _Count | None = None
    include_reasoning: bool | None = Field(None, description="False hides the thinking.")
    reasoning_effort: str | None = Field(None, description="none switches the thinking off.")
    thinking: Thinking | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def params(self) -> SamplingParams:
        given = self.sampling()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise unsupported("add_generation_prompt")
        given["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        given["think"] = self._think(given["think"])
        return SamplingParams(**given)

    def _think(self, asked: Think | None) -> Think | None:
        switches = self.chat_template_kwargs or {}
        if switches.keys() - {"enable_thinking", "thinking"}:
            raise unsupported("chat_template_kwargs")
        if self.reasoning_effort not in (None, "none", "medium", "high", "xhigh", "max"):
            raise unsupported("reasoning_effort")
        disabled = False in switches.values() or self.thinking == Thinking(type="disabled")
        if disabled or asked == "off" or self.reasoning_effort == "none":
            return "off"
        return "hide" if self.include_reasoning is False else asked


class TextBody(Body):
    prompt: (
        str
        | Annotated[list[str], Field(fail_fast=True)]
        | Ids
        | Annotated[list[Ids], Field(fail_fast=True)]
    ) = Field(examples=["The first ten primes are"])
    echo: bool | None = None
    logprobs: _Count | None = None
    add_special_tokens: bool | None = Field(None, description="False adds no BOS to text.")

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)


class TokenizeBody(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Is 221 prime?"}]})

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True

    def text_or_messages(self) -> str | Messages:
        given = [each for each in (self.prompt, self.messages) if each is not None]
        if len(given) != 1:
            raise InputError("Give either a prompt or messages.")
        return given[0]


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: Ids


def unsupported(name: str) -> ApiError:
    message = f"This value of {name} would change the result, and is not supported. Leave it out."
    return ApiError(400, message, param=name, code="unsupported_parameter")
