"""POST /v1/chat/completions"""

from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Response

from finback.server import logprobs
from finback.server.bodies import ChatBody
from finback.server.exchange import Exchange
from finback.server.service import Current, Service
from finback.server.shapes import ChatChoice, ChatCompletion, ChatLogprobs, Message
from finback.text.reply import Delta, Reply, Transcript
from finback.text.tokenizer import Tokenizer

router = APIRouter()


@router.post(
    "/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def chat_completion(body: ChatBody, service: Current) -> Response:
    """Answers the last message, or continues it if it is the assistant's."""
    return _Chat(service, body)


class _Choice:
    def __init__(self, index: int, transcript: Transcript, tokenizer: Tokenizer) -> None:
        self.transcript, self._index, self._tokenizer = transcript, index, tokenizer
        self._begun, self._scored = False, 0

    def pieces(self, deltas: Sequence[Delta]) -> Iterator[ChatChoice]:
        messages = [
            _reasoning(delta.reasoning) if delta.reasoning else Message(content=delta.text)
            for delta in deltas
        ]
        # The role waits for the first token, as load clients time the first chunk.
        if not self._begun:
            self._begun = True
            messages.insert(0, Message(role="assistant", content=""))
        scores, reply = self._new_logprobs(), self.transcript.reply
        if reply or (scores and not messages):
            messages.append(Message())
        for message in messages:
            last = message is messages[-1]
            yield ChatChoice(
                index=self._index,
                delta=message,
                logprobs=scores if last else None,
                finish_reason=reply.finish_reason if reply and last else None,
            )

    def whole(self, reply: Reply) -> ChatChoice:
        message = Message(role="assistant", content=reply.text)
        return ChatChoice(
            index=self._index,
            message=message | _reasoning(reply.reasoning or None),
            logprobs=self._new_logprobs(),
            finish_reason=reply.finish_reason,
        )

    def _new_logprobs(self) -> ChatLogprobs | None:
        transcript = self.transcript
        hidden = transcript.reader.reasoning_tokens if transcript.hides_reasoning else 0
        entries = transcript.logprobs[max(self._scored, hidden) :]
        self._scored = len(transcript.logprobs)
        return logprobs.for_chat(self._tokenizer, entries) if entries else None


def _reasoning(text: str | None) -> Message:
    return Message(reasoning_content=text, reasoning=text)


class _Chat(Exchange):
    id_prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body, prompts=1)
        self._messages, self._params = body.messages, body.params()

    def prepare(self) -> list[_Choice]:
        prompt = self.llm.prompter.prompt(self._messages, think=self._params.think != "off")
        transcripts = self.transcripts(prompt, self._params)
        return [_Choice(i, each, self.llm.tokenizer) for i, each in enumerate(transcripts)]
