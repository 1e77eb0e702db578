"""Several replies to one prompt, of which the commonest answer wins."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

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
        self._stand_for(voters[0])
        self.token_ids, self.logprobs = [], []

    @property
    def requests(self) -> list[Request]:
        return [voter.request for voter in self._voters]

    def answer_now(self) -> None:
        for voter in self._voters:
            voter.answer_now()

    def read(self, update: Update, index: int = 0) -> list[Delta]:
        self._voters[index].read(update)
        replies = (
            [voter.reply for voter in self._voters if voter.reply] if update.finish_reason else []
        )
        if len(replies) < len(self._voters):
            return []
        answers = list(map(self._answer, replies))
        counts = Counter(answer for answer in answers if answer is not None)
        best, count = counts.most_common(1)[0] if counts else (None, 0)
        self._stand_for(self._voters[winner := answers.index(best)])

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
        return self.deltas

    def _stand_for(self, voter: Transcript) -> None:
        vars(self).update(vars(voter))

    def _answer(self, reply: Reply) -> str | None:
        """One that was cut short, or is empty, has no vote."""
        if reply.finish_reason == "tool_calls":
            return " ".join(call.name + call.arguments for call in reply.tool_calls)
        if reply.finish_reason != "stop" or not reply.text.strip():
            return None
        return reply.text if self._exact else final_answer(reply.text)
