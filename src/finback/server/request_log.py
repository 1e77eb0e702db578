"""Gives each request an id and one line in the log, which never holds its text."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

_FREQUENT = ("/health", "/metrics", "/render")  # logged only with --verbose
_CLIENT_LEFT = 499


class RequestLog:
    """Middleware that gives each request an id, and logs one line when the request ends.

    The id is stored in the request's `state.id`. A route may set `state.summary` to add text to the
    log line.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        name = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else secrets.token_hex(12)
        state = scope["state"] = {"id": name, "summary": ""}
        status, began = _CLIENT_LEFT, time.perf_counter()

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = name
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            log.log(
                logging.DEBUG if scope["path"] in _FREQUENT else logging.INFO,
                "%s %s %s %.100s %d %.3fs%s",
                time.strftime("%Y-%m-%dT%H:%M:%S"),
                name,
                scope["method"],
                ascii(scope["path"])[1:-1],
                status,
                time.perf_counter() - began,
                state["summary"],
            )
