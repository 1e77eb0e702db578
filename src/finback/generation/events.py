"""What happens to a reply, in order. The shell, Python and every protocol read these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from finback.chat.messages import CallDelta
from finback.engine.request import Request
from finback.generation.reply import Reply
from finback.runners.base import Logprobs


@dataclass(frozen=True)
class Start:
    """Comes before all that the reply says."""

    prompt_logprobs: list[Logprobs] | None


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a streamed reply. It holds only one of these."""

    reasoning: str = ""
    text: str = ""
    call: CallDelta | None = None


@dataclass(frozen=True)
class End:
    reply: Reply
    is_whole: bool  # it is an answer that the model itself ended
    stop: str = ""  # the stop string that ended it


@dataclass(frozen=True)
class Failed:
    error: Exception


@dataclass(slots=True)
class Token:
    """One more has been generated. Under a vote it may be any voter's, and so precede Start."""

    request: Request
    time: float  # by time.perf_counter
    previous: float | None  # when the request's last one came


# Logprobs are those of one token, and left out for a thought that is hidden.
Event: TypeAlias = Start | Delta | Logprobs | End | Failed | Token
Listener: TypeAlias = Callable[[Sequence[Event]], None]
