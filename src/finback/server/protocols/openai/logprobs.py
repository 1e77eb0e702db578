"""Log-probabilities, in the two forms that OpenAI's routes give them."""

from collections.abc import Sequence

from finback.runners.base import Logprobs
from finback.server.protocols.openai.shapes import Candidate, ChatLogprobs, TextLogprobs
from finback.tokenizer.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def for_chat(tokenizer: Tokenizer, entries: Sequence[Logprobs]) -> ChatLogprobs:
    def candidate(token: int, logprob: float) -> Candidate:
        data = tokenizer.token_bytes(token)
        return Candidate(token=_name(data), logprob=max(logprob, _IMPOSSIBLE), bytes=list(data))

    return ChatLogprobs(
        content=[
            {
                **candidate(entry.token, entry.logprob),
                "top_logprobs": [candidate(*top) for top in entry.top.items()],
            }
            for entry in entries
        ]
    )


def for_text(
    tokenizer: Tokenizer, entries: Sequence[Logprobs | int], offsets: list[int]
) -> TextLogprobs:
    """Formats logprobs as /v1/completions returns them.

    An entry that is only a token id is the prompt's first token, which has no logprob.
    """
    table = TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=offsets)
    for entry in entries:
        top: dict[str, float] | None
        if isinstance(entry, int):
            token, logprob, top = entry, None, None
        else:
            token, logprob, top = entry.token, max(entry.logprob, _IMPOSSIBLE), {}
            for other, score in (*entry.top.items(), (token, logprob)):
                # If two tokens have the same text, the likelier is kept.
                top.setdefault(_name(tokenizer.token_bytes(other)), max(score, _IMPOSSIBLE))
        table["tokens"].append(_name(tokenizer.token_bytes(token)))
        table["token_logprobs"].append(logprob)
        table["top_logprobs"].append(top)
    return table


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
