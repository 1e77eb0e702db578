"""Turns every failure into an HTTP error, in the shape that the request's protocol uses."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from finback.errors import FinbackError, InputError, PromptTooLongError, first_problem

log = logging.getLogger(__name__)

RETRY = {"Retry-After": "1"}

_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Cause(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class AnthropicCause(TypedDict):
    type: str
    message: str


class AnthropicFailure(TypedDict):
    type: str
    error: AnthropicCause


class OllamaFailure(TypedDict):
    error: str


class Failure(TypedDict):
    error: Cause


class Json(Response):
    """A JSON response in ASCII, so that even a lone surrogate from a request can be encoded."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class ApiError(FinbackError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self._headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = Failure(error={"message": message, "type": kind, "param": param, "code": code})

    @property
    def anthropic(self) -> dict[str, Any]:
        usual = self.body["error"]["type"].replace("server_", "api_")
        return {
            "type": "error",
            "error": {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": str(self)},
        }

    def response(self, path: str) -> Response:
        if path.startswith("/api/"):
            return Json({"error": str(self)}, self.status, self._headers)
        body = self.anthropic if path.startswith("/v1/messages") else self.body
        return Json(body, self.status, self._headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case InputError():
            return ApiError(400, str(error), param=error.param)
        case FinbackError():
            return ApiError(500, str(error))
        case RequestValidationError():
            return _invalid(error)
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    # The error's own text may quote the prompt, which is never logged.
    log.error("%s%s", "".join(traceback.format_tb(error.__traceback__)), type(error).__name__)
    return ApiError(500, f"{error!r}. This is a bug in Finback; please report it.")


async def handle(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope["path"])


class Failures:
    """Middleware that turns any exception into an error response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            await as_api_error(error).response(scope["path"])(scope, receive, send)


def _invalid(error: RequestValidationError) -> ApiError:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        cause = first["ctx"]["error"]
        return ApiError(400, f"The body is not JSON: {cause}, at character {first['loc'][1]}.")
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):  # from a validator
        return as_api_error(cause)
    if len(first["loc"]) < 2:
        return ApiError(400, "The body must be a JSON object.")
    path, problem = first_problem([each | {"loc": each["loc"][1:]} for each in error.errors()])
    return ApiError(400, f"{path[0]} {problem}.", param=str(path[0]))
