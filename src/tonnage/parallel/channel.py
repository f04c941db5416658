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


class Channel:
    """Any thread may send; one receives. Tuples and dataclasses arrive as lists."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: bytes) -> None:
        """If the other end has gone, the thread that receives finds out."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(message, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[str, Any] | None:
        """A kind and its content, or None once either end has hung up."""
        try:
            (length,) = _LENGTH.unpack(self._reader.read(_LENGTH.size))
            kind, content = json.loads(self._reader.read(length), object_hook=_read_binary)
        except (OSError, ValueError, struct.error):
            self._reader.close()
            return None
        return kind, content

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def listen_at(host: str) -> socket.socket:
    """On a free port of that address alone."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def encode(kind: str, content: object = None) -> bytes:
    data = json.dumps([kind, content], default=_written, separators=(",", ":")).encode()
    return _LENGTH.pack(len(data)) + data


def _written(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    fields = {"data": base64.b64encode(value).decode()}
    if isinstance(value, bytes):
        return fields
    return {**fields, "type": _ARRAY_TYPES.index(value.dtype.name), "shape": value.shape}


def _read_binary(fields: dict[str, Any]) -> object:
    """Messages hold no dicts, so every JSON object is one that `_written` made."""
    data = base64.b64decode(fields["data"])
    if "type" not in fields:
        return data
    return np.frombuffer(bytearray(data), _ARRAY_TYPES[fields["type"]]).reshape(fields["shape"])
