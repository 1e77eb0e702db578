"""Assembles the routes and their middleware."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from finback.errors import FinbackError
from finback.server import errors, info, web
from finback.server.errors import AnthropicFailure, Failure, OllamaFailure
from finback.server.guards import LOCAL_ORIGINS, Access, BoundedBody
from finback.server.protocols import anthropic, embeddings
from finback.server.protocols.ollama import generate as ollama
from finback.server.protocols.ollama import library
from finback.server.protocols.openai import chat, completions
from finback.server.protocols.responses import route as responses
from finback.server.protocols.responses.store import ResponseStore
from finback.server.request_log import RequestLog
from finback.server.service import Service


def create_app(
    service: Service, *, hosts: Sequence[str] | None, origins: Sequence[str], keys: Sequence[str]
) -> FastAPI:
    everything = ["*"]
    cors: dict[str, Any] = {"allow_methods": everything, "allow_headers": everything}
    cors |= {"allow_origins": origins, "expose_headers": ["x-request-id", "retry-after"]}
    app = FastAPI(
        title="Finback",
        summary="DeepSeek-R1 behind the APIs of OpenAI, Anthropic and Ollama.",
        version="1",
        docs_url=None,  # both pages would run a CDN's scripts where the chat keeps its data
        redoc_url=None,
        redirect_slashes=False,
        responses=_failing_as(Failure),
        exception_handlers=dict.fromkeys(
            (FinbackError, RequestValidationError, HTTPException), errors.handle
        ),
        middleware=[  # outermost first
            Middleware(RequestLog),
            Middleware(CORSMiddleware, allow_origin_regex=LOCAL_ORIGINS, **cors),
            Middleware(errors.Failures),
            Middleware(Access, hosts, origins, keys),
            Middleware(BoundedBody),
        ],
    )
    app.state.service, app.state.responses = service, ResponseStore()
    for router in (
        chat.router,
        completions.router,
        responses.router,
        embeddings.openai,
        info.models,
    ):
        app.include_router(router, prefix="/v1")
        app.include_router(router, include_in_schema=False)  # DeepSeek's API also omits /v1
    app.include_router(anthropic.router, responses=_failing_as(AnthropicFailure))
    for router in (ollama.router, library.router, embeddings.ollama):
        app.include_router(router, responses=_failing_as(OllamaFailure))
    for router in (info.router, web.router):
        app.include_router(router)
    return app


def _failing_as(shape: type) -> dict[int | str, dict[str, Any]]:
    return {"4XX": {"model": shape}, "5XX": {"model": shape}}
