"""Several replies to one prompt, of which the commonest answer wins."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from finback.engine.request import Request, Update
from finback.text.answers import final_answer
from finback.text.reply import Delta, Reply, Vote
from finback.text.transcript import Transcript


class Ballot(Transcript):
    """It says nothing until all have voted, and then all that the first of the winners said.

    With `exact`, answers have a set form, and agree only if all their text does.
    """

    def __init__(self, voters: Sequence[Transcript], *, exact: bool) -> None:
        self._voters, self._exact = voters, exact
        self._speaker, self.reply = voters[0], None

    def __getattr__(self, name: str) -> Any:
        """Its request, reader, tokens and deltas are the first voter's, and then the winner's."""
        return getattr(self._speaker, name)

    @property
    def begun(self) -> bool:
        return self.reply is not None

    @property
    def requests(self) -> list[Request]:
        return [voter.request for voter in self._voters]

    def answer_now(self) -> None:
        for voter in self._voters:
            voter.answer_now()

    def read(self, update: Update, index: int = 0) -> list[Delta]:
        self._voters[index].read(update)
        if not update.finish_reason:
            return []
        replies = [voter.reply for voter in self._voters if voter.reply]
        if len(replies) < len(self._voters):
            return []
        answers = list(map(self._answer, replies))
        counts = Counter(answer for answer in answers if answer is not None)
        best, count = counts.most_common(1)[0] if counts else (None, 0)
        winner = answers.index(best)
        self._speaker = self._voters[winner]

        made = sum(reply.usage.completion_tokens for reply in replies)
        usage = replace(
            replies[0].usage,
            completion_tokens=made,
            reasoning_tokens=sum(reply.usage.reasoning_tokens for reply in replies),
            total_tokens=replies[0].usage.prompt_tokens + made,
        )
        seconds = max(reply.timings.total_time for reply in replies)
        self.reply = replace(
            replies[winner],
            usage=usage,
            timings=replace(replies[winner].timings, total_time=seconds),
            vote=Vote(best, count / len(replies), dict(counts.most_common())),
        )
        return self._speaker.deltas

    def _answer(self, reply: Reply) -> str | None:
        """One that was cut short, or is empty, has no vote."""
        if reply.finish_reason == "tool_calls":
            return " ".join(call.name + _in_order(call.arguments) for call in reply.tool_calls)
        if reply.finish_reason != "stop" or not reply.text.strip():
            return None
        return reply.text if self._exact else final_answer(reply.text)


def _in_order(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except ValueError:  # a stop token cut the call short
        return arguments
