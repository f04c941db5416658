"""The front end's side of an engine loop that runs in a process of its own. `loop_child.py` is the other side."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tonnage.core.children import start_child, stop_child
from tonnage.core.errors import EngineDeadError, TonnageError
from tonnage.core.sequences import EngineStats
from tonnage.engine.loop.engine_loop import log_death
from tonnage.engine.loop.link import Call, LeaseAnswer, Link, Raised, Returned, Start, StepRecorded, Stop
from tonnage.engine.loop.messages import Command, GrowLease, LoopMessage, LoopOutputs, LoopStopped

logger = logging.getLogger("tonnage")

_Result = TypeVar("_Result")


class LoopProcess:
    """A `Loop` in a child process (vLLM's `EngineCoreProc`), where the HTTP server's GIL does not hold up its steps.

    The child exits when the socket closes, however this process ends. Its log goes through this process's handlers.
    """

    first_stats: EngineStats

    def __init__(self) -> None:
        """Starts the child, which holds no model until `start`."""
        try:
            self._process, connection = start_child("tonnage.engine.loop.loop_child", str(logger.getEffectiveLevel()))
        except OSError as error:
            raise TonnageError(f"cannot start the engine's process: {error.strerror}") from None
        self.pids = (self._process.pid,)
        self._link = Link(connection)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()  # so that no caller waits for the socket
        self._threads: list[threading.Thread] = []

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run a picklable function in the child, before `start`. An error there ends the child, and is raised here."""
        result: _Result = self._ask(Call(function))
        return result

    def start(self, load: Start, emit: Callable[[LoopMessage], None]) -> Self:
        """Returns once the weights are loaded. From then on messages come out through `emit`."""
        self.first_stats = self._ask(load)
        self._threads = [
            threading.Thread(target=self._write, name="tonnage-to-loop", daemon=True),
            threading.Thread(target=self._read, args=(emit,), name="tonnage-from-loop", daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        return self

    def send(self, commands: list[Command]) -> None:
        self._outbox.put(commands)

    def acknowledge_step(self) -> None:
        self._outbox.put(StepRecorded())

    def answer_lease(self, granted: bool) -> None:
        self._outbox.put(LeaseAnswer(granted))

    def stop(self) -> None:
        self._outbox.put(Stop())

    def threads(self) -> list[threading.Thread]:
        return self._threads

    def kill(self) -> str:
        """End the child at once. Returns how it ended."""
        ending = stop_child(self._process)
        self._link.close()
        self._outbox.put(None)
        return f"the engine's process ({self._process.pid}) {ending}"

    def _ask(self, request: Call | Start) -> Any:
        try:
            self._link.send(request)
            match self._receive():
                case Returned(value):
                    return value
                case Raised(error):
                    raise error
            raise TonnageError(self.kill())
        except BaseException:
            self.kill()
            raise

    def _receive(self) -> object:
        """The next message that is not a line of the log."""
        while True:
            message = self._link.receive()
            if not isinstance(message, logging.LogRecord):
                return message
            logging.getLogger(message.name).handle(message)

    def _write(self) -> None:
        try:
            while (message := self._outbox.get()) is not None:
                self._link.send(message)
                del message  # it may hold images, whose leases can end before the next one comes
        except Exception:
            logger.exception("A command could not be sent to the engine")
            self.kill()

    def _read(self, emit: Callable[[LoopMessage], None]) -> None:
        """Until the child has gone, which after its `LoopStopped` is when it has freed the model."""
        has_stopped = False
        try:
            while isinstance(message := self._receive(), LoopOutputs | GrowLease | LoopStopped):
                has_stopped = has_stopped or isinstance(message, LoopStopped)
                emit(message)
                del message
        finally:
            ending = self.kill()
            if not has_stopped:
                emit(LoopStopped(log_death(EngineDeadError(ending))))
