"""What a request must pass before a route sees it."""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence
from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finback.server import limits
from finback.server.errors import ApiError

_OPEN_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")


class Access:
    """`hosts` keeps a web page from reaching a private server by pointing its own name at it, and
    `origins` from calling it outright. With no `hosts`, any is answered."""

    def __init__(
        self, app: ASGIApp, hosts: Sequence[str] | None, origins: Sequence[str], keys: Sequence[str]
    ) -> None:
        self._app, self._origins = app, origins
        self._hosts = None if hosts is None else [_host_name(host) for host in hosts]
        self._keys = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        if not self._knows(_host_name(headers.get("host", ""))):
            raise ApiError(403, "The server does not answer to this Host. See --allowed-hosts.")
        if not self._trusts(headers):
            raise ApiError(403, "Pages of this Origin may not call. See --allowed-origins.")
        if self._keys and path not in _OPEN_PATHS and not path.startswith("/static/"):
            self._check_key(headers.get("authorization", ""))
        await self._app(scope, receive, send)

    def _knows(self, host: str) -> bool:
        if self._hosts is None or is_loopback(host):
            return True
        return any(fnmatchcase(host, pattern) for pattern in self._hosts)

    def _trusts(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        # Behind a proxy the Host may differ, but the browser still vouches for its own page.
        if origin is None or headers.get("sec-fetch-site") == "same-origin":
            return True
        own = origin.partition("://")[2] == headers.get("host")
        return own or origin in self._origins or "*" in self._origins

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        matches = sum(hmac.compare_digest(given, known) for known in self._keys)
        if not matches or scheme.lower() != "bearer":
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


class BoundedBody:
    """Reads a body whole, within the limits, and has it parsed as JSON whatever its label."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read(Request(scope, receive))
        except ClientDisconnect:
            return
        if body.count(b"[") + body.count(b"{") > limits.NESTING and (
            await asyncio.to_thread(nesting, body) > limits.NESTING
        ):
            raise ApiError(400, f"The body is nested more than {limits.NESTING} deep.")
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]
        del body

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def nesting(document: bytes) -> int:
    """How deep JSON goes, found without parsing it."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{}'))
    marks = np.frombuffer(unescaped.translate(bytes.maketrans(b"{}", b"[]"), others), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    steps = (outside == ord("[")).astype(np.int8) - (outside == ord("]"))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {limits.BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.STALL_SECONDS} s.") from None
    return bytes(body)


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _digest(key: bytes) -> bytes:
    """Of one length, so that comparing does not even tell how long a key is."""
    return hashlib.sha256(key).digest()
