"""Majority voting (self-consistency): samples several replies, and the commonest answer wins."""

import json
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from finback.generation.answers import final_answer
from finback.generation.events import End, Event, Failed, Listener, Token
from finback.generation.generation import Generation
from finback.generation.reply import Reply, Usage, Vote


class MajorityVote(Generation):
    """A reply chosen by vote. It sends no content until all voters have finished, and then sends
    the content of the first voter with the winning answer."""

    def __init__(self, voters: Sequence[Generation]) -> None:
        self.prompt, self.params = voters[0].prompt, voters[0].params
        self.requests = [request for voter in voters for request in voter.requests]
        self._voters, self._said = voters, [list[Event]() for _ in voters]
        self._ends: dict[int, End] = {}
        self._lock = threading.Lock()  # voters may run on several replicas

    @property
    def usage(self) -> Usage:
        each = [voter.usage for voter in self._voters]
        made, thought = (
            sum(u.completion_tokens for u in each),
            sum(u.reasoning_tokens for u in each),
        )
        prompt = each[0].prompt_tokens
        return Usage(prompt, each[0].cached_tokens, made, thought, prompt + made)

    def listen(self, listener: Listener) -> None:
        for index, voter in enumerate(self._voters):
            voter.listen(partial(self._on_events, listener, index))

    def answer_now(self) -> None:
        for voter in self._voters:
            voter.answer_now()

    def _on_events(self, listener: Listener, index: int, events: Sequence[Event]) -> None:
        with self._lock:
            passed: list[Event] = []
            for event in events:
                if isinstance(event, End):
                    self._ends[index] = event
                else:
                    (passed if isinstance(event, Token | Failed) else self._said[index]).append(
                        event
                    )
            if len(self._ends) == len(self._voters):
                passed += self._result()
            if passed:
                listener(passed)

    def _result(self) -> list[Event]:
        replies = [self._ends[index].reply for index in range(len(self._voters))]
        answers = list(map(self._answer, replies))
        counts = Counter(answer for answer in answers if answer is not None)
        best, count = counts.most_common(1)[0] if counts else (None, 0)
        winner, seconds = answers.index(best), max(r.timings.total_time for r in replies)
        self.reply = replace(
            replies[winner],
            usage=self.usage,
            timings=replace(replies[winner].timings, total_time=seconds),
            vote=Vote(best, count / len(replies), dict(counts.most_common())),
        )
        return [*self._said[winner], End(self.reply, self._ends[winner].is_whole)]

    def _answer(self, reply: Reply) -> str | None:
        """Returns a reply's vote, or None if it is empty or was cut short. Structured answers agree
        only if all their text does."""
        if reply.finish_reason == "tool_calls":
            return " ".join(call.name + _in_order(call.arguments) for call in reply.tool_calls)
        if reply.finish_reason != "stop" or not reply.text.strip():
            return None
        return reply.text if self.params.formats else final_answer(reply.text)


def _in_order(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except ValueError:  # a stop token cut the call short
        return arguments
