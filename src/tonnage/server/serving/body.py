"""Reads and parses a request's body under a lease that covers the bytes and everything made from them."""

import contextlib
from collections.abc import AsyncIterator
from typing import TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from tonnage.core.budget import Lease, Reserve
from tonnage.core.errors import InputError
from tonnage.core.sizes import format_bytes
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.http.errors import StatusError
from tonnage.server.protocol.requests import Body, Conversation

B = TypeVar("B", bound=Body)

# Peak memory of parsing and validating, measured on the worst bodies: 7.1 times the size for a text with one emoji,
# which takes four bytes a character; 61 bytes for a token id, 129 for a short string, 520 for a small object.
_BYTES_PER_BYTE = 8
_BYTES_PER_SEPARATOR = 112
_BYTES_PER_CONTAINER = 256

_NOT_STRUCTURE = bytes(set(range(256)).difference(b'",:[{'))


def body_limit_bytes(reserve: Reserve) -> int:
    """One body may take half of the reserve. Even the smallest reserve then allows 32 bytes per token of context."""
    return reserve.capacity_bytes // 2 // _BYTES_PER_BYTE


def parsing_bytes(raw: bytes, shape: type[Body] = Body) -> int:
    """An upper bound, found without parsing. Punctuation inside strings costs nothing more than other text."""
    marks = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    outside: bytes = marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()
    separators, containers = outside.count(b",") + outside.count(b":"), outside.count(b"[") + outside.count(b"{")
    container_bytes = _BYTES_PER_CONTAINER + shape.translation_bytes
    return _BYTES_PER_BYTE * len(raw) + _BYTES_PER_SEPARATOR * separators + container_bytes * containers


@contextlib.asynccontextmanager
async def read_body(request: Request, shape: type[B], engine: AsyncLLMEngine) -> AsyncIterator[B]:
    """The lease ends with the block, so nothing may keep the body past it."""
    # Browsers let any site post other types to a local port without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise StatusError(415, "the body must be JSON: send the header `Content-Type: application/json`")
    with engine.reserve.lease(0) as lease:
        body = parse_body(await _receive(request, shape, engine.reserve, lease), shape)
        if isinstance(body, Conversation):
            lease.resize(lease.amount - (_BYTES_PER_BYTE - 1) * engine.images.inline_chars(body.messages))
        yield body


def parse_body(raw: bytes, shape: type[B]) -> B:
    try:
        fields = from_json(raw, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError("the body must be a JSON object, in braces")
    shape = shape.shape_for(fields)
    try:
        return shape.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        raise first_mistake(error, shape) from None


async def _receive(request: Request, shape: type[Body], reserve: Reserve, lease: Lease) -> bytes:
    """Leases what has arrived, not what was announced, so a slow uploader holds only what it has sent."""
    limit_bytes = body_limit_bytes(reserve)
    too_large = f"the body is over this server's limit of {limit_bytes:,} bytes: send less in one request"
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise StatusError(413, too_large)
    received = bytearray()
    try:
        async for chunk in request.stream():
            if len(received) + len(chunk) > limit_bytes:
                raise StatusError(413, too_large)
            lease.resize(2 * (len(received) + len(chunk)))  # it is copied when it grows
            received += chunk
    except ClientDisconnect:
        raise InputError("the client left before its body had arrived") from None
    lease.resize(_BYTES_PER_BYTE * len(received))
    raw = bytes(received)
    needed_bytes, allowed_bytes = parsing_bytes(raw, shape), _BYTES_PER_BYTE * limit_bytes
    if needed_bytes > allowed_bytes:
        raise StatusError(
            413,
            f"the body has so many values that parsing it takes {format_bytes(needed_bytes)}, and this server's limit "
            f"is {format_bytes(allowed_bytes)}: send less in one request",
        )
    lease.resize(needed_bytes)
    return raw


def first_mistake(error: ValidationError, shape: type[Body]) -> InputError:
    mistake = error.errors(include_url=False, include_input=False)[0]
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return InputError(str(cause), cause.param)
    name, *inside = map(str, mistake["loc"])
    if mistake["type"] == "missing":
        return InputError(f"{'.'.join([name, *inside])} is required", name)
    if wanted := shape.model_fields[name].description:  # a union, of which pydantic blames every member in turn
        return InputError(f"{name} must be {wanted}", name)
    return InputError(f"{'.'.join([name, *inside])}: {mistake['msg']}", name)
