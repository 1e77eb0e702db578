"""Leaves out a chat's oldest turns when it outgrows the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from finback.chat.messages import Message

_REPLY_SHARE = 4  # a quarter of the context is reserved for the reply
_DROPPED_AT_ONCE = 4  # about a quarter of the turns go at once, so the prefix cache can hit


def turns_to_drop(
    chat: Sequence[Message],
    prompt_length: Callable[[list[Message]], int],
    context: int,
    max_tokens: int | None,
) -> int:
    """Returns how many of the oldest turns must be dropped to leave room for the reply.

    A turn is a user's message and every message that answers it. The last turn stays even if it is
    too long.
    """
    limit = context - min(max_tokens or context, context // _REPLY_SHARE)
    last = sum(message.role == "user" for message in chat) - 1

    def fits(dropped: int) -> bool:
        return prompt_length(without_turns(chat, dropped)) <= limit

    if last < 1 or fits(0):
        return 0
    needed = bisect_left(range(last), True, lo=1, key=fits)
    # A power of two, so that the prompt begins the same way for the next several turns.
    step = 1 << max((last - needed) // _DROPPED_AT_ONCE, 1).bit_length() - 1
    return min(-(-needed // step) * step, last)


def without_turns(chat: Sequence[Message], count: int) -> list[Message]:
    """Returns the chat without its `count` oldest turns. System messages stay."""
    questions = [index for index, message in enumerate(chat) if message.role == "user"]
    first = questions[count] if count else 0
    return [m for index, m in enumerate(chat) if index >= first or m.role == "system"]
