"""The sources of GSM8K answers: a model in this process, or a server."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Protocol

from finback.bench.endpoint import CHAT, COMPLETIONS, Endpoint, RequestError
from finback.chat.formats.registry import DEFAULT_FORMAT
from finback.errors import InputError
from finback.evals.gsm8k.options import EvalOptions
from finback.evals.gsm8k.prompts import STOPS
from finback.options import SamplingParams

if TYPE_CHECKING:
    from finback.api import LLM

PAUSES = (1.0, 2.0, 4.0)  # seconds before each further try


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    finish_reason: str


class Solver(Protocol):
    async def __aenter__(self) -> dict[str, Any]:
        """Returns the settings that identify this solver's answers, including `model`."""

    async def __aexit__(self, *_: object) -> None: ...

    async def answer(self, prompt: str) -> Answer: ...


def sampling(options: EvalOptions) -> dict[str, Any]:
    """Returns the run's sampling options, under the names that Python and HTTP share."""
    usual = {} if options.chat else {"max_tokens": 256, "temperature": 0.0, "stop": STOPS}
    names = ("max_tokens", "temperature", "seed", "think_budget", "votes")
    given = {name: getattr(options, name) for name in names}
    return usual | {name: value for name, value in given.items() if value is not None}


class LocalSolver:
    """Answers with a model in this process, and closes that model at the end."""

    def __init__(self, llm: "LLM", options: EvalOptions) -> None:
        self._llm, self._chat, self._params = llm, options.chat, SamplingParams(**sampling(options))
        self._waiters = ThreadPoolExecutor(options.num_concurrent)

    async def __aenter__(self) -> dict[str, Any]:
        from finback.api.identity import identity
        from finback.generation.defaults import Defaults

        llm, chosen = self._llm, self._llm.model.options
        return {
            "model": llm.model.checkpoint.name,
            "precision": llm.plan.precision,
            "runner": llm.plan.runner,
            "revision": chosen.revision,
            "calibration": chosen.calibration,
            "chat_template": chosen.chat_template,
            "max_model_len": chosen.max_model_len,
            "identity": identity(llm.model),
        } | ({} if llm.defaults == Defaults() else {"preset": asdict(llm.defaults)})

    async def __aexit__(self, *_: object) -> None:
        self._llm.close()  # first, since the threads wait for its replies
        self._waiters.shutdown()

    async def answer(self, prompt: str) -> Answer:
        self._llm.load()  # on this thread, where Ctrl-C can end a download
        return await asyncio.wrap_future(self._waiters.submit(self._answer, prompt))

    def _answer(self, prompt: str) -> Answer:
        if self._chat:
            reply = self._llm.chat(prompt, self._params)
        else:
            [reply] = self._llm.generate([prompt], self._params)
        return Answer(reply.text, reply.reasoning, reply.finish_reason)


class ServerSolver:
    """Answers through a server. A request that keeps failing ends the run and is not scored."""

    def __init__(self, url: str, model: str | None, options: EvalOptions) -> None:
        self._endpoint = Endpoint(url, options.api_key, options.timeout)
        self._model, self._options = model, options

    async def __aenter__(self) -> dict[str, Any]:
        await self._endpoint.__aenter__()
        try:
            self._model = self._model or await self._endpoint.only_model()
        except BaseException:
            await self.__aexit__()
            raise
        return {"model": self._model, "base_url": self._endpoint.root}

    async def __aexit__(self, *_: object) -> None:
        await self._endpoint.__aexit__()

    async def answer(self, prompt: str) -> Answer:
        chat, deadline = self._options.chat, time.monotonic() + self._options.timeout
        url, pauses = self._endpoint.url(CHAT if chat else COMPLETIONS), iter(PAUSES)
        asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        body = {"model": self._model, **asked, **sampling(self._options)}
        if "think_budget" in body:  # by the name that vLLM knows too
            body["thinking_token_budget"] = body.pop("think_budget")
        while True:
            try:
                return _read_answer(await self._endpoint.json(url, body), chat, self._options.votes)
            except RequestError as error:
                pause = None
                if error.status == 429:  # a full queue is not a failure, so wait and retry
                    pause = error.wait or PAUSES[0]
                elif not error.status or error.status >= 500:
                    pause = next(pauses, None)
                if pause is None or time.monotonic() + pause > deadline:
                    raise self._endpoint.explain(error) from None
            await asyncio.sleep(pause)


def _read_answer(reply: dict[str, Any], chat: bool, votes: int | None) -> Answer:
    try:
        choice = reply["choices"][0]
        reason = choice.get("finish_reason") or "stop"
        message = choice["message"] if chat else {"content": choice["text"]}
        text = message.get("content") or ""
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        if not all(isinstance(part, str) for part in (text, thought, reason)):
            raise TypeError
    except (AttributeError, LookupError, TypeError):
        raise RequestError("The reply does not have OpenAI's shape.") from None
    if (votes or 1) > 1 and not choice.get("vote"):
        raise InputError("This server takes no votes. Drop --votes, or run the model here.")
    if reason in ("abort", "error"):
        raise RequestError("The server gave up on the request.")
    if chat and not thought:  # some servers leave the thought in the content
        think, end_think = DEFAULT_FORMAT.think, DEFAULT_FORMAT.end_think
        if end_think in text:
            thought, _, text = text.rpartition(end_think)
        elif text.lstrip().startswith(think):
            thought, text = text, ""
    return Answer(text, thought, reason)
