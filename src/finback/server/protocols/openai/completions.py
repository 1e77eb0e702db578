"""POST /v1/completions"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from fastapi import APIRouter, Response

from finback.chat.prompt import Prompt, PromptBuilder
from finback.generation.events import Delta, Event, Start
from finback.generation.generation import Generation
from finback.options import SamplingParams
from finback.runners.base import Logprobs
from finback.server.protocols.openai import logprobs
from finback.server.protocols.openai.bodies import TextBody
from finback.server.protocols.openai.response import OpenAiResponse, reply_in, vote_of
from finback.server.protocols.openai.shapes import TextChoice, TextCompletion
from finback.server.service import Current, Service
from finback.tokenizer.tokenizer import valid_text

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
    """Formats one completion as an entry of the response's `choices`.

    `echoed` holds the prompt tokens that the `echo` option puts before the completion.
    """

    def __init__(
        self, index: int, generation: Generation, prompter: PromptBuilder, echoed: Sequence[int]
    ) -> None:
        self.generation, self._index, self._tokenizer = generation, index, prompter.tokenizer
        self._echoed, self._started, self._length = echoed, False, 0
        self._decoder = self._tokenizer.decoder(generation.prompt.tokens[-1], prompter.hidden)

    def pieces(self, events: Sequence[Event]) -> Iterator[TextChoice]:
        """Yields a chunk for each engine step, even one that adds no text yet."""
        self._started |= any(isinstance(event, Start) for event in events)
        if self._started:
            yield self.whole(events)

    def whole(self, events: Sequence[Event]) -> TextChoice:
        text, entries, offsets = "", list[Logprobs | int](), list[int]()
        for event in events:
            match event:
                case Start(scores) if self._echoed:
                    decoder, scores = self._tokenizer.decoder(), scores or []
                    texts = [decoder.feed(token) for token in self._echoed]
                    text = "".join(texts) + decoder.flush()
                    offsets, self._length = (
                        [*accumulate(map(len, texts), initial=0)][:-1],
                        len(text),
                    )
                    entries = [self._echoed[0], *scores[len(scores) - len(texts) + 1 :]]
                case Delta():
                    text += event.text
                case Logprobs(token):
                    entries.append(event)
                    offsets.append(self._length)
                    self._length += len(self._decoder.feed(token))
        wanted, reply = self.generation.params.logprobs is not None, reply_in(events)
        table = logprobs.for_text(self._tokenizer, entries, offsets) if wanted else None
        reason = reply.finish_reason if reply else None
        choice = TextChoice(index=self._index, text=text, logprobs=table, finish_reason=reason)
        if reply and reply.vote:
            choice["vote"] = vote_of(reply.vote)
        return choice


class _Completion(OpenAiResponse):
    id_prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"
    is_chat = False

    def __init__(self, service: Service, body: TextBody) -> None:
        self._asked, given = body, body.sampling()
        self._only_echo = bool(body.echo) and given.get("max_tokens") == 0
        if self._only_echo:
            given["max_tokens"] = 1
        params = SamplingParams(
            **given,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        super().__init__(service, body, params, len(body.prompts))

    def choices(self) -> list[_Choice]:
        choices: list[_Choice] = []
        tokenizer, limit = self.llm.tokenizer, self.llm.model.max_tokenized
        for given in self._asked.prompts:
            own = tokenizer.encode(valid_text(given), limit) if isinstance(given, str) else given
            adds = isinstance(given, str) and self._asked.add_special_tokens is not False
            prompt = Prompt(tokenizer.with_bos(own) if adds else own)
            for generation in self.generations(prompt, self.n, prompt_only=self._only_echo):
                # An added BOS is not echoed, since clients find their tokens by counting from the
                # start.
                echoed = own[-len(generation.prompt.tokens) :] if self._asked.echo else ()
                choices.append(_Choice(len(choices), generation, self.llm.prompter, echoed))
        return choices
