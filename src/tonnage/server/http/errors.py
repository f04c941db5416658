"""Failures as HTTP replies, in a shape that clients of OpenAI and of every vLLM version can read, or in Anthropic's."""

import logging
import re
from http import HTTPStatus
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tonnage.core.errors import EngineDeadError, InputError, OverloadedError, PromptTooLongError, TonnageError
from tonnage.core.terminal import printable

logger = logging.getLogger(__name__)

_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 429: "RateLimitError", 500: "InternalServerError"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPIC_PATH = re.compile(r"/v1/messages(/|$)")  # anywhere, as --root-path may stand before it
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
MAX_MESSAGE_CHARS = 2000  # a message may quote the request
_MAX_LOGGED_CHARS = 400


class StatusError(InputError):
    """Bad input that has a more exact status than 400, or one of OpenAI's codes that clients act on."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param)
        self.status, self.code = status, code


def error_body(error: Exception) -> dict[str, Any]:
    """The nested form, with the flat form's keys beside it. The reason is logged; an unforeseen one is not shown."""
    message = str(error)
    match error:
        case StatusError():
            status = error.status
        case HTTPException():
            status, message = error.status_code, f"{error.detail}: /docs lists the routes"
        case InputError():
            status = 400
        case OverloadedError():
            status = 429
        case EngineDeadError():
            status = 503
        case TonnageError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "internal error: the server's log has the details"
    _log_reason(status, message)
    detail = {
        "message": message[:MAX_MESSAGE_CHARS].encode(errors="replace").decode(),
        "type": _TYPES.get(status) or HTTPStatus(status).phrase.replace(" ", "") + "Error",
        "param": error.param if isinstance(error, InputError) else None,
        "code": status,
    }
    named = {"code": error.code} if isinstance(error, StatusError) and error.code else {}
    return {"error": detail | named, "object": "error", **detail}


def _log_reason(status: int, message: str) -> None:
    """The access log's next line has the client and the path."""
    level = logging.WARNING if status == 429 or status >= 500 else logging.INFO
    logger.log(level, "Answering %d: %s", status, printable(message[:_MAX_LOGGED_CHARS]))


def anthropic_error_body(error: Exception, body: dict[str, Any]) -> dict[str, Any]:
    """An error and its `error_body`, in Anthropic's shape."""
    message = body["message"]
    if isinstance(error, PromptTooLongError):  # Claude Code compacts its history at these words
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.max_tokens - 1} maximum"
    detail = {"type": _ANTHROPIC_TYPES.get(body["code"], "invalid_request_error"), "message": message}
    if body["param"] == "thread":  # at this code, the SDK's tool runner goes on without a thread
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail}


def error_response(error: Exception, path: str = "") -> Response:
    """In the shape that clients of this path read."""
    body = error_body(error)
    shaped = anthropic_error_body(error, body) if _ANTHROPIC_PATH.search(path) else body
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(body["code"])
    return Response(to_json(shaped), body["code"], headers, "application/json")
