"""Failures as HTTP replies, in a shape that clients of OpenAI and of every vLLM version can read."""

import logging
from http import HTTPStatus
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tonnage.core.errors import EngineDeadError, InputError, OverloadedError, TonnageError

logger = logging.getLogger(__name__)

_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 429: "RateLimitError", 500: "InternalServerError"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
MAX_MESSAGE_CHARS = 2000  # a message may quote the request


class StatusError(InputError):
    """Bad input that has a more exact status than 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.status = status


def error_body(error: Exception) -> dict[str, Any]:
    """The nested form, with the flat form's keys beside it. An unforeseen error is logged, and not shown."""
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
    detail = {
        "message": message[:MAX_MESSAGE_CHARS].encode(errors="replace").decode(),
        "type": _TYPES.get(status) or HTTPStatus(status).phrase.replace(" ", "") + "Error",
        "param": error.param if isinstance(error, InputError) else None,
        "code": status,
    }
    return {"error": detail, "object": "error", **detail}


def error_response(error: Exception) -> Response:
    body = error_body(error)
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(body["code"])
    return Response(to_json(body), body["code"], headers, "application/json")
