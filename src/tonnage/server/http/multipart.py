"""Reads a multipart form with one file, under a lease that grows as it arrives. Nothing goes to disk."""

import contextlib
import logging
import mmap
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from tonnage.core.budget import Lease, Reserve
from tonnage.core.errors import InputError
from tonnage.core.sizes import KIB
from tonnage.server.http.errors import StatusError

_MAX_PARTS = 64
_MAX_FORM_BYTES = 32 * KIB  # of all that is not the file: boundaries, headers and fields
_BYTES_PER_FORM_BYTE = 8  # as bytes, and as text of four bytes a character

logging.getLogger("python_multipart").setLevel(logging.ERROR)  # it warns of each bad body, whose sender is told


class Upload(NamedTuple):
    """A parsed multipart form: its text fields, and its one file."""

    fields: dict[str, list[str]]
    data: mmap.mmap  # its first `size` bytes are the file
    size: int


def upload_limit_bytes(reserve: Reserve) -> int:
    return reserve.capacity_bytes // 2


async def read_upload(request: Request, lease: Lease, limit_bytes: int) -> Upload:
    """The part named `file` is the file. Leases what has arrived, so a slow uploader holds only what it has sent."""
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        raise StatusError(415, "the body must be multipart/form-data, as `curl -F file=@clip.mp3` sends it")
    if not (boundary := parameters.get(b"boundary")):
        raise InputError("Content-Type lacks its boundary: let the client library write that header")
    announced_bytes = int(request.headers.get("content-length", limit_bytes))
    if announced_bytes > limit_bytes + _MAX_FORM_BYTES:
        raise _too_large(limit_bytes)
    try:
        form, received_bytes = _Form(min(announced_bytes, limit_bytes)), 0
        parser = form.parser(boundary)
        async for chunk in request.stream():
            for start in range(0, len(chunk), _MAX_FORM_BYTES):  # so that fields are not far over when it is seen
                piece = chunk[start : start + _MAX_FORM_BYTES]
                received_bytes += len(piece)
                lease.resize(form.size + _BYTES_PER_FORM_BYTE * (received_bytes - form.size))
                parser.write(piece)
                if received_bytes - form.size > _MAX_FORM_BYTES:
                    raise StatusError(
                        413, f"the form has over {_MAX_FORM_BYTES:,} bytes besides the audio, whose field is `file`"
                    )
    except ClientDisconnect:
        raise InputError("the client left before its body had arrived") from None
    except FormParserError as error:
        raise InputError(f"the body is not valid multipart/form-data: {error}") from None
    if not form.is_complete:
        raise InputError("the body ends before its closing boundary: send it again")
    if not form.size:
        raise InputError("file is missing or empty: send the audio as `curl -F file=@clip.mp3` does", "file")
    lease.resize(form.size + _BYTES_PER_FORM_BYTE * (received_bytes - form.size))
    return Upload(form.fields, form.data, form.size)


class _Form:
    """The file goes to a mapping of its own: it is never copied as it grows, and leaves no gap in the heap."""

    def __init__(self, capacity_bytes: int) -> None:
        self.fields: dict[str, list[str]] = {}
        self.data = mmap.mmap(-1, max(1, capacity_bytes), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            self.data.madvise(mmap.MADV_NOHUGEPAGE)
        self.size = 0
        self.is_complete = False
        self._parts = 0
        self._name: str | None = None
        self._header, self._value = bytearray(), bytearray()

    def parser(self, boundary: bytes) -> MultipartParser:
        """The form does not keep it, so that no cycle holds the file after its lease has ended."""
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": self._add,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(bytes(self._value))[1].get(b"name", b"").decode(errors="replace")
            if self._name == "file" and self.size:
                raise InputError("the form has two files: send one in each request", "file")
        self._header.clear()
        self._value.clear()

    def _add(self, data: bytes, start: int, end: int) -> None:
        if self._name != "file":
            return self._value.extend(data[start:end])
        if self.size + end - start > len(self.data):
            raise _too_large(len(self.data))
        self.size += self.data.write(data[start:end])

    def _end_part(self) -> None:
        name, self._name, self._parts = self._name, None, self._parts + 1
        if not name:
            raise InputError("a part of the form has no name in its Content-Disposition")
        if self._parts > _MAX_PARTS:
            raise InputError(f"the form has over {_MAX_PARTS} fields")
        if name != "file":
            try:
                self.fields.setdefault(name.removesuffix("[]"), []).append(self._value.decode("utf-8-sig"))
            except UnicodeDecodeError:
                raise InputError(f"{name!r:.40} is not UTF-8 text; the audio's field is `file`", name[:40]) from None
        self._value.clear()

    def _end(self) -> None:
        self.is_complete = True


def _too_large(limit_bytes: int) -> StatusError:
    advice = "compress it to mp3 or opus, or send it in parts"
    return StatusError(413, f"the file is over this server's limit of {limit_bytes:,} bytes: {advice}", "file")
