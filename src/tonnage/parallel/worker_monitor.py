"""The engine's line to each rank, and its watch over them. When one fails, all are stopped."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tonnage.core.errors import EngineDeadError, InputError, TonnageError
from tonnage.parallel.channel import Channel, Message
from tonnage.parallel.rank import PULSE_SECONDS

_DEFAULT_TIMEOUT_SECONDS = 30
_STARTING_TIMEOUT_SECONDS = 600  # at least: loading torch's libraries from a cold disk holds up even the pulse


class Member(NamedTuple):
    """A rank's process."""

    connection: socket.socket
    machine: str
    place: str  # where a person finds it
    stop: Callable[[], str]  # kills it, and says how it ended


@dataclass
class _Line:
    channel: Channel
    inbox: queue.SimpleQueue[tuple[str, Any] | None] = field(default_factory=queue.SimpleQueue)
    silent_seconds: float = 0
    worked_ns: int = 0  # the processor time of the thread that runs its steps
    loaded_bytes: int = 0


def rank_timeout_seconds() -> int:
    asked = os.environ.get("TONNAGE_RANK_TIMEOUT", "").strip() or str(_DEFAULT_TIMEOUT_SECONDS)
    if not (asked.isdecimal() and int(asked) >= 1):
        raise InputError(f"TONNAGE_RANK_TIMEOUT is {asked!r}; it should be a whole number of seconds, at least 1")
    return int(asked)


class WorkerMonitor:
    def __init__(self, members: Sequence[Member], timeout_seconds: int, advance: Callable[[int], None]) -> None:
        """The ranks' progress in loading goes to `advance`."""
        self.started = False
        self.failure: TonnageError | None = None
        self._members, self._timeout_seconds, self._advance = members, timeout_seconds, advance
        self._lines = [_Line(Channel(member.connection)) for member in members]
        self._awaited: int | None = None
        self._idle_seconds = 0.0  # that the engine has waited, with no rank at work
        self._lock, self._stopped = threading.RLock(), threading.Event()
        for rank in range(len(members)):
            threading.Thread(target=self._listen, args=(rank,), name=f"tonnage-rank-{rank}", daemon=True).start()
        threading.Thread(target=self._watch, name="tonnage-watch", daemon=True).start()

    def tell(self, rank: int, message: Message) -> None:
        self._lines[rank].channel.send(message)

    def hear(self, rank: int) -> Any:
        """Waits for the content of the rank's next answer."""
        self._awaited, self._idle_seconds = rank, 0
        message = None if self._stopped.is_set() else self._lines[rank].inbox.get()
        self._awaited = None
        if message is None:
            raise self.failure or EngineDeadError("the ranks have been stopped")
        return message[1]

    def stop(self) -> None:
        with self._lock:
            if not self._stopped.is_set():
                self._stopped.set()
                for member, line in zip(self._members, self._lines, strict=True):
                    member.stop()
                    line.channel.close()
                    line.inbox.put(None)

    def _listen(self, rank: int) -> None:
        line = self._lines[rank]
        while message := line.channel.receive():
            kind, content = message
            line.silent_seconds = 0
            if kind == "pulse":
                self._note_pulse(line, *content)
            elif kind == "failed":
                exit_status, reason = content
                self._fail(rank, f"failed: {reason}", is_input=exit_status == InputError.exit_status)
            else:
                line.inbox.put(message)
        if not self._stopped.is_set():
            self._fail(rank, self._members[rank].stop())

    def _note_pulse(self, line: _Line, worked_ns: int, loaded_bytes: int) -> None:
        if worked_ns > line.worked_ns:
            self._idle_seconds = 0
        if loaded_bytes > line.loaded_bytes and not self.started:
            with self._lock:
                self._advance(loaded_bytes - line.loaded_bytes)
        line.worked_ns, line.loaded_bytes = worked_ns, loaded_bytes

    def _watch(self) -> None:
        """It counts its own turns, not the clock, so time in which the engine itself was suspended does not count."""
        while not self._stopped.wait(PULSE_SECONDS):
            timeout = self._timeout_seconds if self.started else max(self._timeout_seconds, _STARTING_TIMEOUT_SECONDS)
            advice = f"for {timeout} s; if it is only slow, raise TONNAGE_RANK_TIMEOUT"
            self._idle_seconds += PULSE_SECONDS
            for rank, line in enumerate(self._lines):
                line.silent_seconds += PULSE_SECONDS
                if line.silent_seconds > timeout:
                    self._fail(rank, f"has given no sign of life {advice}")
            # A little later, so that a silent rank is named rather than one that waits for it.
            if self.started and (awaited := self._awaited) is not None and self._idle_seconds > timeout + 1:
                self._fail(awaited, f"has not finished its step, and no rank has done any work {advice}")

    def _fail(self, rank: int, what: str, *, is_input: bool = False) -> None:
        with self._lock:
            if not self._stopped.is_set():
                kind = EngineDeadError if self.started else InputError if is_input else TonnageError
                self.failure = kind(f"rank {rank} ({self._members[rank].place}) {what}")
                self.stop()
