"""One line of a batch file, and the HTTP request that it stands for."""

import asyncio
import re
import time
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from pydantic_core import from_json, to_json

from tonnage.core.budget import Lease
from tonnage.core.errors import InputError
from tonnage.core.files.json_lines import Line, read_lines
from tonnage.core.sizes import KIB, MIB
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.http.errors import StatusError
from tonnage.server.protocol.route import ENDPOINTS
from tonnage.server.serving.body import body_limit_bytes, parsing_bytes

_TASKS = {path: endpoint.task for endpoint in ENDPOINTS.values() for path in endpoint.paths}
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,1024}"|-?\d{1,20})')
_SURVEY_BYTES = 1 * MIB
_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class HttpRequest(NamedTuple):
    """A POST request, for the server's app."""

    path: str
    content_type: str
    body: bytes


def survey(file: IO[bytes], name: str) -> Iterator[Line]:
    """The lines of a batch file. Raises if it is a file of another kind, before a model is loaded for it."""
    first_mistake, has_request = None, False
    for line in read_lines(file, name, _SURVEY_BYTES):
        if not has_request:
            if line.data == b"[":
                raise InputError(f"{name} is a JSON array, not one request on each line: convert it with `jq -c '.[]'`")
            try:
                has_request = not line.is_whole or bool(_fields(line.data))
            except InputError as error:
                first_mistake = first_mistake or f"{name}, line {line.number}: {error}"
        yield line
    if first_mistake and not has_request:
        raise InputError(f"{first_mistake}; no other line is a request either")


class RequestReader:
    """Turns lines into HTTP requests, within the engine's reserve."""

    def __init__(self, engine: AsyncLLMEngine) -> None:
        self._engine = engine
        self.max_line_bytes = body_limit_bytes(engine.reserve)
        if engine.model_config.transcribes:
            from tonnage.vision.urls import UrlReader

            args = engine.args
            self._urls = UrlReader(
                args.allowed_media_domains or (), args.allowed_local_media_path, args.image_fetch_seconds
            )

    def parse(self, line: Line) -> dict[str, Any]:
        """The line's fields. Its body is JSON again, unless it names an audio file."""
        if not line.is_whole:
            raise StatusError(413, f"the line is over the limit of {self.max_line_bytes:,} bytes: send less in one")
        with self._engine.reserve.lease(parsing_bytes(line.data), "body"):
            fields = _fields(line.data)
            _check(fields)
            if not (_TASKS[fields["url"]] == "transcription" and self._engine.model_config.transcribes):
                fields["body"] = to_json(fields["body"])
            return fields

    async def http_request(self, fields: dict[str, Any], lease: Lease) -> HttpRequest:
        """Takes the body out of `fields`. `lease` holds an audio file."""
        body = fields.pop("body")
        if isinstance(body, bytes):
            return HttpRequest(fields["url"], "application/json", body)
        return await asyncio.to_thread(self._upload, fields["url"], body, lease)

    def _upload(self, path: str, body: dict[str, Any], lease: Lease) -> HttpRequest:
        import httpx2

        if "file" in body or not isinstance(body.get("file_url"), str):
            raise InputError("in a batch, give the audio as file_url: a data:, http: or https: URL", "file_url")
        try:
            deadline = time.monotonic() + self._urls.seconds
            audio = self._urls.read(body.pop("file_url"), deadline, lambda more: lease.resize(lease.amount + more))
        except InputError as error:
            raise InputError(f"file_url is read as an image's URL is, and {error}", "file_url") from None
        lease.resize(2 * len(audio), "file_url")
        form = {name: _form_values(value) for name, value in body.items() if value is not None}
        request = httpx2.Request("POST", path, data=form, files={"file": ("audio", audio)})
        return HttpRequest(path, request.headers["content-type"], request.read())


def guess_custom_id(line: Line) -> str | int | None:
    """For a line that is not a valid request."""
    found = _CUSTOM_ID.search(line.data, 0, 64 * KIB) or _CUSTOM_ID.search(line.data[-64 * KIB :])
    try:
        custom_id: str | int | None = from_json(found[1]) if found else None
    except ValueError:
        return None
    return custom_id


def _fields(data: bytes) -> dict[str, Any]:
    try:
        data.decode()
        fields = from_json(data, allow_inf_nan=False, cache_strings=False)
    except UnicodeDecodeError:
        raise InputError("it is not valid UTF-8: save the file as UTF-8") from None
    except ValueError as error:
        raise InputError(f"it is not valid JSON: {str(error).replace('line 1 column', 'column')}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("body"), dict):
        raise InputError(f"it is not an object with a body, like {_EXAMPLE}", "body")
    return fields


def _check(fields: dict[str, Any]) -> None:
    if type(fields.get("custom_id")) not in (str, int):
        raise InputError("it needs a custom_id, a string that its result repeats", "custom_id")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise InputError("its method must be POST", "method")
    url = fields.get("url")
    if not isinstance(url, str) or url not in _TASKS:
        raise InputError(f"its url, {url!r:.80}, is not one of {', '.join(_TASKS)}", "url")
    if fields["body"].get("stream"):
        raise InputError("a result cannot be streamed: leave out stream", "stream")
    if str(fields["body"].get("encoding_format")).startswith("bytes"):
        raise InputError("a result is JSON: set encoding_format to float or base64", "encoding_format")


def _form_values(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each if isinstance(each, str) else to_json(each).decode() for each in values]
