"""The web chat's page, files and routes, and the page that describes the API."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from finback.api import LLM
from finback.chat.messages import Message, read_messages
from finback.chat.truncation import turns_to_drop
from finback.errors import InputError
from finback.server.protocols.openai.bodies import ChatBody
from finback.server.service import Client, Current
from finback.server.web.reference import reference_page
from finback.server.web.worker import Renderer

MAX_CHARACTERS = 50_000

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
_FILES = {
    path.name: path
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _TYPES
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types rendered"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",  # an upgrade must not mix old modules with new
}

router = APIRouter()
_renderer = Renderer()


class RenderRequest(BaseModel):
    # Checked in the route, as pydantic's own length check refuses a lone surrogate.
    text: str = Field(json_schema_extra={"maxLength": MAX_CHARACTERS})


class RenderReply(BaseModel):
    """Markdown rendered as HTML, in two parts: finished blocks and blocks that may still grow."""

    settled: str = Field(description="The blocks that no further text can change.")
    tail: str = Field(description="The blocks that may still grow.")
    consumed: int = Field(description="How much text `settled` covers, in UTF-16 code units.")


@router.get("/", include_in_schema=False)
def page() -> Response:
    return static("index.html")


@router.get("/docs", include_in_schema=False)
def reference(request: Request) -> Response:
    return Response(reference_page(request.app.openapi()), headers=_HEADERS, media_type="text/html")


@router.get("/static/{name}", include_in_schema=False)
def static(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, "The web chat has no such file")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


@router.post("/fit", include_in_schema=False)
async def fit(body: ChatBody, service: Current, client: Client) -> dict[str, int]:
    """Tells the page how many of a chat's oldest turns to leave out."""
    offer, params = await service.offer(body.model, client), body.params()

    def count(llm: LLM) -> int:
        def length(chat: list[Message]) -> int:
            return len(offer.chat_prompt(llm, chat, params).tokens)

        return turns_to_drop(read_messages(body.messages), length, llm.context, params.max_tokens)

    async with service.use(offer) as instance:
        return {"turns_to_drop": await asyncio.to_thread(count, instance.llm)}


@router.post("/render", summary="Markdown, maths and code as safe HTML")
async def render(request: RenderRequest) -> RenderReply:
    """Renders Markdown as HTML for the web chat.

    While a text grows, send only the part after the `consumed` offset of the previous response.
    """
    if len(request.text) > MAX_CHARACTERS:
        raise InputError(
            f"text has {len(request.text):,} characters and the limit is {MAX_CHARACTERS:,}. "
            "Send it in parts."
        )
    return RenderReply(**(await _renderer.render(request.text))._asdict())
