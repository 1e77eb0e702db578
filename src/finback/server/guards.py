"""The checks that a request must pass before a route sees it."""

import asyncio
import hashlib
import hmac
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finback.server import limits
from finback.server.errors import ApiError

# In a list of hosts, stands for every name that cannot be registered publicly.
LOCAL_NAMES = "local-names"
# Pages that this machine serves, and desktop apps. A public site can have none of these origins.
LOCAL_ORIGINS = (
    r"https?://(([\w-]+\.)*localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?"
    r"|(app|file|tauri|vscode-webview|vscode-file)://.*"
)

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa", ".svc")
_OPEN_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")


class Access:
    """Checks a request's Host against DNS rebinding, its Origin, and its API key.

    If `hosts` is None, any Host is accepted.
    """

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
        scope["state"]["client"] = ""
        if self._keys and path not in _OPEN_PATHS and not path.startswith("/static/"):
            scope["state"]["client"] = self._check_key(headers).hex()
        await self._app(scope, receive, send)

    def _knows(self, host: str) -> bool:
        if self._hosts is None or is_loopback(host):
            return True
        if LOCAL_NAMES in self._hosts and _is_local_name(host):
            return True
        return any(fnmatchcase(host, pattern) for pattern in self._hosts)

    def _trusts(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        # Behind a proxy the Host may differ, but the browser still vouches for its own page.
        if origin is None or headers.get("sec-fetch-site") == "same-origin":
            return True
        is_own = origin.partition("://")[2] == headers.get("host")
        is_local = re.fullmatch(LOCAL_ORIGINS, origin) is not None
        return is_own or is_local or origin in self._origins or "*" in self._origins

    def _check_key(self, headers: Headers) -> bytes:
        """Returns the API key's hash. Anthropic's clients send x-api-key as well as any bearer
        token."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = (token * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
        digests = (_digest(key.strip().encode("latin-1")) for key in keys)
        matches = [
            each for each in digests for known in self._keys if hmac.compare_digest(each, known)
        ]
        if not matches:
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return matches[0]


class BoundedBody:
    """Reads a request's body within the limits, and treats it as JSON whatever its Content-Type.

    Large requests are then prepared one at a time, so that together they take little memory and
    leave threads for small ones.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            pieces = await _read(Request(scope, receive))
        except ClientDisconnect:
            return
        with ExitStack() as turn:
            if sum(map(len, pieces)) > limits.LARGE_BODY:
                await self._turn.acquire()
                turn.callback(self._turn.release)
            scope["state"]["end_turn"] = turn.close
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            unread: list[Message] = [{"type": "http.request", "body": await _joined(pieces)}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            async def answer(message: Message) -> None:
                turn.close()  # otherwise a client that does not read would hold the lock
                await send(message)

            await self._app(scope, replay, answer)


async def _joined(pieces: list[bytes]) -> bytes:
    body = b"".join(pieces)
    pieces.clear()
    if body.count(b"[") + body.count(b"{") > limits.NESTING and (
        await asyncio.to_thread(nesting, body) > limits.NESTING
    ):
        raise ApiError(400, f"The body is nested more than {limits.NESTING} deep.")
    return body


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_local_name(host: str) -> bool:
    """Returns whether a host is an address, has no dot, or is in a private network's domain."""
    with suppress(ValueError):
        return bool(ip_address(host))
    return "." not in host or host.endswith(_PRIVATE_DOMAINS)


def nesting(document: bytes) -> int:
    """Returns the nesting depth of a JSON document, without parsing it."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{}'))
    marks = np.frombuffer(unescaped.translate(bytes.maketrans(b"{}", b"[]"), others), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    steps = (outside == ord("[")).astype(np.int8) - (outside == ord("]"))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


async def _read(request: Request) -> list[bytes]:
    too_large = ApiError(413, f"The body is larger than {limits.BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    pieces, size = [], 0
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for piece in request.stream():
                pieces.append(piece)
                if (size := size + len(piece)) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.STALL_SECONDS} s.") from None
    return pieces


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _digest(key: bytes) -> bytes:
    """Hashes a key, so that the time of a comparison does not reveal its length."""
    return hashlib.sha256(key).digest()
