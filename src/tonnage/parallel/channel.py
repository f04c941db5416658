"""The socket between the engine and a worker. Messages are MessagePack, so nothing that arrives can run code."""

import contextlib
import dataclasses
import socket
import struct
import threading
from typing import Any

import msgpack
import numpy as np

_LENGTH = struct.Struct("<Q")
_ARRAY_TYPES = ("int32", "float32")
_ARRAY, _ATTACHMENT = 1, 2  # our extension types
_MAX_INLINE_BYTES = 1024
_UNICODE_ERRORS = "surrogatepass"  # a path, or an error that quotes one, may not be UTF-8

Message = tuple[bytes, ...]  # the length and the body, then the attachments: images' files, which are never copied


class Channel:
    """One end of a connection. Any thread may send; one receives. Tuples and dataclasses arrive as lists."""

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
            body = self._reader.read(length)
            kind, content = msgpack.unpackb(body, ext_hook=self._read_extension, unicode_errors=_UNICODE_ERRORS)
        except (OSError, ValueError, struct.error):
            self._reader.close()
            return None
        return kind, content

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read_extension(self, code: int, payload: bytes) -> object:
        if code == _ATTACHMENT:
            (length,) = _LENGTH.unpack(payload)
            return self._reader.read(length)
        dtype, shape, data = msgpack.unpackb(payload)
        return np.frombuffer(bytearray(data), _ARRAY_TYPES[dtype]).reshape(shape)


def listen_at(host: str) -> socket.socket:
    """Listens on a free port of that address alone."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def encode(kind: str, content: object = None) -> Message:
    """Serializes a message once, for any number of channels. A dataclass's large `bytes` become attachments."""
    attachments: list[bytes] = []

    def detached(value: object) -> object:
        if not isinstance(value, bytes) or len(value) <= _MAX_INLINE_BYTES:
            return value
        attachments.append(value)
        return msgpack.ExtType(_ATTACHMENT, _LENGTH.pack(len(value)))

    def packable(value: Any) -> object:
        if isinstance(value, np.ndarray):
            array = [_ARRAY_TYPES.index(value.dtype.name), value.shape, value.tobytes()]
            return msgpack.ExtType(_ARRAY, msgpack.packb(array))
        return [detached(getattr(value, field.name)) for field in dataclasses.fields(value)]

    body = msgpack.packb([kind, content], default=packable, unicode_errors=_UNICODE_ERRORS)
    return _LENGTH.pack(len(body)) + body, *attachments
