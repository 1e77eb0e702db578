"""A client for an OpenAI-compatible server, used by the load tests and evaluations."""

import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from finback.errors import FinbackError, InputError

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

_QUICK = 30.0  # seconds, for routes that generate nothing


class RequestError(FinbackError):
    """One request failed. `status` is None unless the server refused it outright."""

    def __init__(self, message: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(message)
        self.status, self.wait = status, wait


class Endpoint:
    """A server's address, given as its root, its /v1, or the whole URL of a route."""

    def __init__(self, base_url: str, api_key: str | None, timeout: float) -> None:
        self._base = _checked(base_url).rstrip("/")
        self.root = re.sub(r"/v1(/(chat/)?completions)?$", "", self._base)
        key = (api_key or _inherited_key(self._base)).strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        # Close idle connections early, so that the server's timeout cannot close one during a
        # request.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=self._headers, read_bufsize=1 << 22
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def url(self, route: str) -> str:
        """Returns the URL of a route under the base URL, without repeating /v1."""
        route = "/" + route.lstrip("/")
        return (self.root if route.startswith("/v1/") else self._base) + route

    @asynccontextmanager
    async def request(
        self, url: str, body: Any = None, timeout: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a GET, or a POST if there is a body. Every failure raises a RequestError."""
        seconds, method = timeout or self._timeout, "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, url, json=body, timeout=aiohttp.ClientTimeout(total=seconds)
            ) as response:
                if not response.ok:
                    raise await _refusal(response)
                yield response
        except TimeoutError:
            raise RequestError(f"No whole reply came within {seconds:g} s.") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise RequestError(f"The connection failed: {_short(str(error))}") from None

    async def json(self, url: str, body: Any = None, timeout: float | None = None) -> Any:
        async with self.request(url, body, timeout) as response:
            return parse_reply(await response.read())

    async def ask(self, route: str, body: Any = None) -> Any:
        """Calls a route at the server's root, such as /tokenize, and returns its JSON."""
        return await self.json(self.root + route, body, _QUICK)

    async def only_model(self) -> str:
        """Asks the server for its model's name, for a user who gave none."""
        try:
            names = [str(model["id"]) for model in (await self.ask("/v1/models"))["data"]]
        except RequestError as error:
            raise self.explain(error) from None
        except (KeyError, TypeError):
            names = []
        if not names:
            raise InputError(f"{self.root} lists no model. Name one with --model.")
        if len(names) > 1:
            raise InputError(f"{self.root} serves {', '.join(names)}. Choose one with --model.")
        return names[0]

    def explain(self, error: RequestError) -> FinbackError:
        """Turns a failed request into an error that tells the user what to do."""
        if error.status in (401, 403):
            return InputError(f"{self.root}: {error} Give --api-key.")
        if error.status in (400, 404, 405, 413, 422):
            return InputError(f"{self.root}: {error} Check the URL, the model and the lengths.")
        return FinbackError(f"{self.root}: {error} Check that the server is running there.")


def parse_reply(data: bytes) -> dict[str, Any]:
    """Parses the JSON of a whole reply, or of one event of a stream."""
    try:
        reply = json.loads(data)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict):
        raise RequestError(f"The reply is not a JSON object: {_short(_text(data))}")
    if reply.get("error"):
        raise RequestError(f"The server reported an error: {_message(data)}")
    return reply


async def _refusal(response: aiohttp.ClientResponse) -> RequestError:
    message = _message(await response.read() or (response.reason or "").encode())
    wait = response.headers.get("Retry-After", "")
    seconds = float(wait) if wait.isdecimal() else None
    return RequestError(f"HTTP {response.status}: {message}", response.status, seconds)


def _message(data: bytes) -> str:
    try:
        return _short(str(json.loads(data)["error"]["message"]))
    except (ValueError, RecursionError, KeyError, TypeError):
        return _short(_text(data))


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _short(text: str) -> str:
    """Shortens a server's message to one printable line that ends in a full stop."""
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line[:300].rstrip(".") + "."


def _inherited_key(url: str) -> str:
    """Returns OPENAI_API_KEY, but only for a URL to which OpenAI's own client would send it."""
    home = urlsplit(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")
    return os.environ.get("OPENAI_API_KEY", "") if urlsplit(url)[:2] == home[:2] else ""


def _checked(url: str) -> str:
    whole = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(whole)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or parts.query or parts.fragment:
        raise InputError(f"{url!r} is not a server's URL. Write it as http://localhost:8000.")
    if parts.username is not None:
        raise InputError("The URL holds a user's name. Leave it out, and give --api-key.")
    return whole
