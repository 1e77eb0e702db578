"""Embeddings: OpenAI's POST /v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

import asyncio
import base64
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from starlette.types import Receive, Scope, Send

from finback.api import Embedder
from finback.errors import InputError
from finback.quant.encoding import Floats
from finback.server import limits
from finback.server.errors import Json as JsonResponse
from finback.server.protocols.ollama.generate import KeepAlive
from finback.server.protocols.translated import Json
from finback.server.response import unless_abandoned
from finback.server.service import Current, Service

openai, ollama = APIRouter(), APIRouter()

_TEXTS_PER_TURN = 32  # so that one short query need not wait behind a long document


def _texts(given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise InputError(
            "input holds token ids, which are another model's. Send text; in LangChain, set "
            "check_embedding_ctx_length=False.",
            "input",
        )
    return [given] if isinstance(given, str) else given or []


class _Body(BaseModel):
    model: str | None = None
    dimensions: int | None = Field(None, description="Keeps only the first dimensions.")
    truncate: bool | None = Field(None, description="False refuses a text beyond the context.")
    keep_alive: KeepAlive | None = None


class EmbedBody(_Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A cat", "A dog"]}]})

    input: Annotated[
        list[str],
        Field(default=[], max_length=limits.EMBEDDED_TEXTS, fail_fast=True),
        BeforeValidator(_texts),
    ]
    encoding_format: Literal["float", "base64"] | None = None


class LegacyEmbedBody(_Body):
    prompt: str | None = None


class _Result(NamedTuple):
    model: str
    vectors: list[Floats]
    tokens: int
    load_seconds: float
    seconds: float


@openai.post("/embeddings", response_model=Json)
async def embeddings(body: EmbedBody, service: Current) -> Response:
    """OpenAI's embeddings."""
    if not body.input:
        raise InputError("input holds no text.", "input")

    def encoded(vector: Floats) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return _as_list(vector)

    def document(result: _Result) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(result.vectors)
        ]
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        return {"object": "list", "data": data, "model": result.model, "usage": usage}

    return _Embeddings(service, body, body.input, document)


@ollama.post("/api/embed", response_model=Json)
async def embed(body: EmbedBody, service: Current) -> Response:
    """Ollama's embeddings. With no input, it only loads the model."""

    def document(result: _Result) -> Json:
        return {
            "model": result.model,
            "embeddings": list(map(_as_list, result.vectors)),
            "total_duration": round(result.seconds * 1e9),
            "load_duration": round(result.load_seconds * 1e9),
            "prompt_eval_count": result.tokens,
        }

    return _Embeddings(service, body, [] if body.input == [""] else body.input, document)


@ollama.post("/api/embeddings", response_model=Json)
async def embed_one(body: LegacyEmbedBody, service: Current) -> Response:
    """Ollama's older route, for one text."""

    def document(result: _Result) -> Json:
        return {"embedding": _as_list(result.vectors[0]) if result.vectors else []}

    return _Embeddings(service, body, [body.prompt] if body.prompt else [], document)


def _as_list(vector: Floats) -> Any:
    """Converts an embedding to a list of floats, rounded to nine decimal places.

    Further digits are beyond fp32's precision, and would double the response's size.
    """
    return vector.astype(np.float64).round(9).tolist()


class _Embeddings(Response):
    """Computes embeddings while it is being sent, so that a client that leaves cancels them."""

    def __init__(
        self,
        service: Service,
        body: _Body,
        texts: Sequence[str],
        document: Callable[[_Result], Json],
    ) -> None:
        super().__init__()
        self._service, self._body, self._texts, self._document = service, body, texts, document

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            result = await self._compute(scope["state"])
            scope["state"]["summary"] = f" prompt={result.tokens}"
            response = await asyncio.to_thread(lambda: JsonResponse(self._document(result)))
            await response(scope, receive, send)

        await unless_abandoned(answer(), receive)

    async def _compute(self, state: Json) -> _Result:
        body, began = self._body, time.perf_counter()
        offer = await self._service.offer(body.model, state["client"], embeds=True)
        async with self._service.use(offer, body.keep_alive, state["end_turn"]) as instance:
            embedder, load_seconds = instance.model, time.perf_counter() - began
            assert isinstance(embedder, Embedder)
            with instance.admit(1):
                tokenize = partial(embedder.tokenize, truncate=body.truncate is not False)
                texts, vectors = await asyncio.to_thread(tokenize, self._texts), list[Floats]()
                state["end_turn"]()
                for start in range(0, len(texts), _TEXTS_PER_TURN):
                    part = texts[start : start + _TEXTS_PER_TURN]
                    async with instance.embedding_turn:
                        vectors.extend(
                            await asyncio.to_thread(embedder.embed_tokens, part, body.dimensions)
                        )
        seconds, tokens = time.perf_counter() - began, sum(map(len, texts))
        return _Result(body.model or offer.names[0], vectors, tokens, load_seconds, seconds)
