"""The socket between the front end and the loop's process, and the messages that only those two need."""

import contextlib
import io
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tonnage.core.sequences import Core
from tonnage.core.sizes import KIB
from tonnage.text.tokenizer.base import Tokenizer

_READ_BYTES = 64 * KIB  # a reader that has waited for the GIL takes all the steps that have come meanwhile


class Call(NamedTuple):
    """A request to call a function in the loop's process. The reply is a `Returned` or a `Raised`."""

    function: Callable[[], object]


class Start(NamedTuple):
    """A request to load the model and run the loop. The reply is a `Returned` with its first stats, or a `Raised`."""

    load_tokenizer: Callable[[], Tokenizer]
    load_core: Callable[[Tokenizer], Core]


class Returned(NamedTuple):
    """The result of a `Call` or a `Start`."""

    value: Any


class Raised(NamedTuple):
    """The failure of a `Call` or a `Start`."""

    error: BaseException


class StepRecorded(NamedTuple):
    """The front end has recorded the oldest step that it had not yet acknowledged."""


class LeaseAnswer(NamedTuple):
    """The answer to a `GrowLease`."""

    granted: bool


class Stop(NamedTuple):
    """A request to end after the step in progress."""


class Link:
    """One end of the socket. Any thread may send; one receives.

    Messages are pickles, since nothing but a process and its own child can reach the socket. They are written and read
    in pieces, so neither end holds a large one both as objects and as bytes.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = io.BufferedReader(socket.SocketIO(connection, "rb"), _READ_BYTES)
        self._sending = threading.Lock()

    def send(self, message: object) -> int:
        """Returns its size in bytes. If the other end has gone, the thread that receives finds out."""
        writer = _Writer(self._socket)
        with self._sending, contextlib.suppress(OSError):
            pickle.dump(message, writer, pickle.HIGHEST_PROTOCOL)
        return writer.written_bytes

    def receive(self) -> object:
        """None once either end has hung up."""
        try:
            return pickle.load(self._reader)
        except (EOFError, OSError, pickle.UnpicklingError):
            return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class _Writer:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.written_bytes = 0

    def write(self, data: bytes) -> None:
        self._socket.sendall(data, socket.MSG_NOSIGNAL)
        self.written_bytes += memoryview(data).nbytes
