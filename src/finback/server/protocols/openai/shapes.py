"""The types of the server's responses, for both the type checker and the OpenAPI page."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails
    prompt_cache_hit_tokens: int
    prompt_cache_miss_tokens: int


class Candidate(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class Function(TypedDict):
    name: NotRequired[str]
    arguments: str


class Call(TypedDict, total=False):
    index: int  # in a stream
    id: str
    type: Literal["function"]
    function: Function


class Vote(TypedDict):
    answer: str | None
    share: float
    counts: dict[str, int]


class Message(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[Call]
    reasoning_content: str | None
    reasoning: str | None


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[Message]
    delta: NotRequired[Message]  # in a stream
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    thinking_ended: NotRequired[str]  # model, budget, time, user, loop, context or max_tokens
    vote: NotRequired[Vote]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None
    vote: NotRequired[Vote]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    usage: Usage


class TextCompletion(Envelope):
    choices: list[TextChoice]
    usage: Usage


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    thinks: bool
    embeds: bool


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class DraftStats(TypedDict):
    enabled: bool
    method: str
    total_draft_tokens: int
    total_accepted_tokens: int
    acceptance_rate: float
    average_tokens_per_forward: float
    distribution: dict[str, int]  # the count of steps for each number of accepted draft tokens
    distribution_percent: dict[str, float]
