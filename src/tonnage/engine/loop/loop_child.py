"""The program of the loop's process: a `LoopThread`, joined to the socket of a `LoopProcess`."""

import gc
import logging
import logging.handlers
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from tonnage.core.sizes import MIB
from tonnage.engine.loop.engine_loop import LoopThread
from tonnage.engine.loop.link import Call, LeaseAnswer, Link, Raised, Returned, Start, StepRecorded, Stop
from tonnage.engine.loop.messages import LoopMessage, LoopOutputs

# A busy HTTP server takes several of Python's 5 ms turns to record a step, which is longer than a GPU takes for the
# next. So the loop may run ahead by this many steps, while they are this small; `IN_FLIGHT_BYTES` of the plan holds
# them. A larger step, with prompt logprobs or pooled states, is recorded before the next is sent, as on a thread.
MAX_STEPS_AHEAD = 32
MAX_BYTES_AHEAD = 1 * MIB


class StepWindow:
    """The steps that have been sent and not yet recorded. One thread sends, and another acknowledges."""

    def __init__(self) -> None:
        self._sizes: deque[int] = deque()
        self._acknowledgements: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_lifted = False

    def wait_for_room(self) -> None:
        while not self._is_lifted and (len(self._sizes) >= MAX_STEPS_AHEAD or sum(self._sizes) > MAX_BYTES_AHEAD):
            self._acknowledgements.get()
            self._sizes.popleft()

    def add(self, size_bytes: int) -> None:
        self._sizes.append(size_bytes)

    def acknowledge(self) -> None:
        self._acknowledgements.put(None)

    def lift(self) -> None:
        """For a loop that is stopping, whose last step need not be recorded."""
        self._is_lifted = True
        self.acknowledge()


class _LogSender(logging.handlers.QueueHandler):
    def __init__(self, link: Link) -> None:
        super().__init__(queue.SimpleQueue())
        self._link = link

    def enqueue(self, record: logging.LogRecord) -> None:
        self._link.send(record)


class _Child:
    _loop: LoopThread  # set before the reply to `Start`, and so before any command comes

    def __init__(self, link: Link) -> None:
        self._link = link
        self._window = StepWindow()

    def serve(self) -> NoReturn:
        """This thread only reads, so it sees the front end go at once, even during a load or a step."""
        try:
            while self._handle(self._link.receive()):
                pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _handle(self, message: object) -> bool:
        match message:
            case StepRecorded():
                self._window.acknowledge()
            case list(commands):
                self._loop.send(commands)
            case LeaseAnswer(granted):
                self._loop.answer_lease(granted)
            case Stop():
                self._loop.stop()
                self._window.lift()
            case Call(function):
                threading.Thread(target=self._reply, args=(function,), daemon=True).start()
            case Start():
                threading.Thread(target=self._run_loop, args=(message,), daemon=True).start()
        return message is not None

    def _reply(self, function: Callable[[], object]) -> bool:
        """Returns whether it succeeded."""
        try:
            self._link.send(Returned(function()))
        except BaseException as error:
            self._link.send(Raised(_portable(error)))
            return False
        return True

    def _run_loop(self, start: Start) -> None:
        def load() -> object:
            tokenizer = start.load_tokenizer()
            self._loop = LoopThread(lambda: start.load_core(tokenizer), tokenizer, self._emit)
            gc.freeze()  # a full collection then skips the libraries' objects, and stalls no step
            return self._loop.first_stats

        if self._reply(load):
            self._loop.thread.join()
        os._exit(0)

    def _emit(self, message: LoopMessage) -> None:
        if isinstance(message, LoopOutputs) and message.step_times:
            self._window.wait_for_room()
            self._window.add(self._link.send(message))
            self._loop.acknowledge_step()
        else:
            self._link.send(message)


def _portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note. One of a library's may not unpickle, or would import the library."""
    trace = "".join(traceback.format_exception(error))
    try:
        is_ours = type(error).__module__.partition(".")[0] in ("builtins", "tonnage")
        portable: BaseException | None = pickle.loads(pickle.dumps(error)) if is_ours else None
    except Exception:
        portable = None
    portable = portable or RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(f"In the engine's process:\n{trace}")
    return portable


def main(log_level: int, descriptor: int) -> NoReturn:
    # A supervisor may signal every process of the service. The front end drains its requests, and then stops this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler does not pass to the ranks
    os.set_inheritable(descriptor, False)
    link = Link(socket.socket(fileno=descriptor))
    logger = logging.getLogger("tonnage")
    logger.setLevel(log_level)
    logger.addHandler(_LogSender(link))
    logger.propagate = False
    _Child(link).serve()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
