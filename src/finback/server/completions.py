"""POST /v1/completions"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from fastapi import APIRouter, Response

from finback.params import SamplingParams
from finback.runners.base import Logprobs
from finback.server import logprobs
from finback.server.bodies import TextBody
from finback.server.exchange import Exchange, vote_of
from finback.server.service import Current, Service
from finback.server.shapes import TextChoice, TextCompletion
from finback.text.prompt import Prompt
from finback.text.reply import Delta, Reply
from finback.text.tokenizer import Tokenizer, valid_text
from finback.text.transcript import Transcript

router = APIRouter()


@router.post(
    "/completions",
    response_model=TextCompletion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def completion(body: TextBody, service: Current) -> Response:
    """Continues raw prompts: no template is applied, and no reasoning is split off."""
    return _Completion(service, body)


class _Choice:
    """`echoed` are the prompt's last tokens, to be said again before the reply."""

    def __init__(
        self, index: int, transcript: Transcript, tokenizer: Tokenizer, echoed: Sequence[int]
    ) -> None:
        self.transcript, self._index, self._tokenizer = transcript, index, tokenizer
        decoder = tokenizer.decoder(hidden=set())
        texts = [decoder.feed(token) for token in echoed]
        self._echo, self._echoed = "".join(texts) + decoder.flush(), echoed
        self._offsets = list(accumulate(map(len, texts), initial=0))[:-1]
        self._length = len(self._echo)
        self._decoder = tokenizer.decoder(after=transcript.request.tokens[-1])
        self._scored = 0

    def pieces(self, deltas: Sequence[Delta]) -> Iterator[TextChoice]:
        yield self._next("".join(delta.text for delta in deltas))

    def whole(self, reply: Reply) -> TextChoice:
        return self._next(reply.text)

    def _next(self, text: str) -> TextChoice:
        transcript, table = self.transcript, None
        if transcript.request.sampling.logprobs is not None:
            entries = self._echoed_logprobs()
            for entry in transcript.logprobs[self._scored :]:
                entries.append(entry)
                self._offsets.append(self._length)
                self._length += len(self._decoder.feed(entry.token))
            table = logprobs.for_text(self._tokenizer, entries, self._offsets)
        text, self._scored = self._echo + text, len(transcript.logprobs)
        self._echo, self._echoed, self._offsets = "", (), []
        reply = transcript.reply
        reason = reply.finish_reason if reply else None
        choice = TextChoice(index=self._index, text=text, logprobs=table, finish_reason=reason)
        if reply and reply.vote:
            choice["vote"] = vote_of(reply.vote)
        return choice

    def _echoed_logprobs(self) -> list[Logprobs | int]:
        if not self._echoed:
            return []
        scores = self.transcript.prompt_logprobs or []
        return [self._echoed[0], *scores[len(scores) - len(self._echoed) + 1 :]]


class _Completion(Exchange):
    id_prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: TextBody) -> None:
        super().__init__(service, body, len(body.prompts))
        self._asked, given = body, body.sampling()
        self._only_echo = body.echo and given["max_tokens"] == 0
        if self._only_echo:
            given["max_tokens"] = 1
        self._params = SamplingParams(
            **given,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )

    def prepare(self) -> list[_Choice]:
        choices: list[_Choice] = []
        tokenizer, most = self.llm.tokenizer, self.llm.model.most_read
        for given in self._asked.prompts:
            own = tokenizer.encode(valid_text(given), most) if isinstance(given, str) else given
            adds = isinstance(given, str) and self._asked.add_special_tokens is not False
            prompt = Prompt(tokenizer.with_bos(own) if adds else own)
            for transcript in self.transcripts(prompt, self._params):
                for request in transcript.requests if self._only_echo else ():
                    request.max_tokens, request.beams, request.guide = 0, None, None
                # Not a BOS that was added: clients find their tokens by counting from the start.
                echoed = own[-transcript.request.prompt_length :] if self._asked.echo else ()
                choices.append(_Choice(len(choices), transcript, tokenizer, echoed))
        return choices
