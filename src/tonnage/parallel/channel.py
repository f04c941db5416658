"""Messages between the engine and a rank. They are JSON, so nothing that arrives can run code."""

import base64
import contextlib
import dataclasses
import json
import socket
import struct
import threading
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")
_ARRAY_TYPES = ("int32", "float32")
_MAX_INLINE_BYTES = 1024

Message = tuple[bytes, ...]  # the JSON, then the images' files that it lists, which the sender does not copy


class Channel:
    """Any thread may send; one receives. Tuples and dataclasses arrive as lists."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """If the other end has gone, the thread that receives finds out."""
        with self._sending, contextlib.suppress(OSError):
            for part in message:
                self._socket.sendall(part, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[str, Any] | None:
        """A kind and its content, or None once either end has hung up."""
        try:
            (length,) = _LENGTH.unpack(self._reader.read(_LENGTH.size))
            kind, content = json.loads(self._reader.read(length), object_hook=self._read_binary)
        except (OSError, ValueError, struct.error):
            self._reader.close()
            return None
        return kind, content

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read_binary(self, fields: dict[str, Any]) -> object:
        if "following" in fields:
            return self._reader.read(fields["following"])
        data = base64.b64decode(fields["data"])
        if "type" not in fields:
            return data
        return np.frombuffer(bytearray(data), _ARRAY_TYPES[fields["type"]]).reshape(fields["shape"])


def listen_at(host: str) -> socket.socket:
    """On a free port of that address alone."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def encode(kind: str, content: object = None) -> Message:
    files: list[bytes] = []

    def written(value: Any) -> object:
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
        if isinstance(value, bytes) and len(value) > _MAX_INLINE_BYTES:
            files.append(value)
            return {"following": len(value)}
        fields = {"data": base64.b64encode(value).decode()}
        if isinstance(value, bytes):
            return fields
        return {**fields, "type": _ARRAY_TYPES.index(value.dtype.name), "shape": value.shape}

    data = json.dumps([kind, content], default=written, separators=(",", ":")).encode()
    return _LENGTH.pack(len(data)) + data, *files
