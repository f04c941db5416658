"""The executor's connections to its workers, and the watchdog over them. When one fails, all are stopped."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tonnage.core.errors import EngineDeadError, InputError, TonnageError
from tonnage.parallel.channel import Channel, Message
from tonnage.parallel.worker import HEARTBEAT_SECONDS

_DEFAULT_TIMEOUT_SECONDS = 30
_STARTING_TIMEOUT_SECONDS = 600  # at least: loading torch's libraries from a cold disk holds up even the heartbeat


class WorkerHandle(NamedTuple):
    """A started worker, as the engine holds it: its socket, its place, and a way to stop it."""

    connection: socket.socket
    machine: str
    place: str  # where a person finds it
    stop: Callable[[], str]  # kills it, and says how it ended


@dataclass
class _WorkerState:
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
    """Carries messages to and from the workers, and fails them all if one dies, falls silent or hangs."""

    def __init__(self, workers: Sequence[WorkerHandle], timeout_seconds: int, advance: Callable[[int], None]) -> None:
        """The ranks' progress in loading goes to `advance`."""
        self.started = False
        self.failure: TonnageError | None = None
        self._workers, self._timeout_seconds, self._advance = workers, timeout_seconds, advance
        self._states = [_WorkerState(Channel(worker.connection)) for worker in workers]
        self._awaited: int | None = None
        self._idle_seconds = 0.0  # that the engine has waited, with no rank at work
        self._lock, self._stopped = threading.RLock(), threading.Event()
        for rank in range(len(workers)):
            threading.Thread(target=self._listen, args=(rank,), name=f"tonnage-rank-{rank}", daemon=True).start()
        threading.Thread(target=self._watch, name="tonnage-watch", daemon=True).start()

    def send(self, rank: int, message: Message) -> None:
        self._states[rank].channel.send(message)

    def receive(self, rank: int) -> Any:
        """Waits for the content of the rank's next answer."""
        self._awaited, self._idle_seconds = rank, 0
        message = None if self._stopped.is_set() else self._states[rank].inbox.get()
        self._awaited = None
        if message is None:
            raise self.failure or EngineDeadError("the ranks have been stopped")
        return message[1]

    def stop(self) -> None:
        with self._lock:
            if not self._stopped.is_set():
                self._stopped.set()
                for worker, state in zip(self._workers, self._states, strict=True):
                    worker.stop()
                    state.channel.close()
                    state.inbox.put(None)

    def _listen(self, rank: int) -> None:
        state = self._states[rank]
        while message := state.channel.receive():
            kind, content = message
            state.silent_seconds = 0
            if kind == "heartbeat":
                self._note_heartbeat(state, *content)
            elif kind == "failed":
                exit_status, reason = content
                self._fail(rank, f"failed: {reason}", is_input=exit_status == InputError.exit_status)
            else:
                state.inbox.put(message)
        if not self._stopped.is_set():
            self._fail(rank, self._workers[rank].stop())

    def _note_heartbeat(self, state: _WorkerState, worked_ns: int, loaded_bytes: int) -> None:
        if worked_ns > state.worked_ns:
            self._idle_seconds = 0
        if loaded_bytes > state.loaded_bytes and not self.started:
            with self._lock:
                self._advance(loaded_bytes - state.loaded_bytes)
        state.worked_ns, state.loaded_bytes = worked_ns, loaded_bytes

    def _watch(self) -> None:
        """It counts its own turns, not the clock, so time in which the engine itself was suspended does not count."""
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            timeout = self._timeout_seconds if self.started else max(self._timeout_seconds, _STARTING_TIMEOUT_SECONDS)
            advice = f"for {timeout} s; if it is only slow, raise TONNAGE_RANK_TIMEOUT"
            self._idle_seconds += HEARTBEAT_SECONDS
            for rank, state in enumerate(self._states):
                state.silent_seconds += HEARTBEAT_SECONDS
                if state.silent_seconds > timeout:
                    self._fail(rank, f"has given no sign of life {advice}")
            # A little later, so that a silent rank is named rather than one that waits for it.
            if self.started and (awaited := self._awaited) is not None and self._idle_seconds > timeout + 1:
                self._fail(awaited, f"has not finished its step, and no rank has done any work {advice}")

    def _fail(self, rank: int, what: str, *, is_input: bool = False) -> None:
        with self._lock:
            if not self._stopped.is_set():
                start_up_error = InputError if is_input else TonnageError
                kind = EngineDeadError if self.started else start_up_error
                self.failure = kind(f"rank {rank} ({self._workers[rank].place}) {what}")
                self.stop()
