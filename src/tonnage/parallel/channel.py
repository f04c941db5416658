"""Messages between the engine and a rank. They are JSON, so nothing that arrives can run code."""

import base64
import contextlib
import json
import socket
import struct
import threading
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")
_ARRAY_TYPES = ("int32", "float32")


class Channel:
    """Any thread may send; one receives. Tuples arrive as lists."""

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
            kind, content = json.loads(self._reader.read(length), object_hook=_read_array)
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
    data = json.dumps([kind, content], default=_write_array, separators=(",", ":")).encode()
    return _LENGTH.pack(len(data)) + data


def _write_array(array: Any) -> dict[str, object]:
    return {"type": _ARRAY_TYPES.index(array.dtype.name), "data": base64.b64encode(array).decode()}


def _read_array(fields: dict[str, Any]) -> object:
    return np.frombuffer(bytearray(base64.b64decode(fields["data"])), _ARRAY_TYPES[fields["type"]])
