"""The thread that runs the loop behind AsyncLLMEngine. It never waits for a reader."""

import asyncio
import contextlib
import logging
import os
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Literal

from tonnage.core.api.sampling_params import RequestOutputKind
from tonnage.core.errors import EngineDeadError
from tonnage.core.process import FORKED
from tonnage.core.sequences import Core, EngineStats
from tonnage.engine.frontend.request_state import RequestState
from tonnage.engine.frontend.request_tracker import RequestTracker

logger = logging.getLogger("tonnage")

Command = Literal["add", "abort", "close"]

_IDLE_SECONDS = 1  # how often an idle engine looks whether a rank has died


class EngineThread:
    stats: EngineStats  # replaced after every step and command

    def __init__(self, load_core: Callable[[], Core]) -> None:
        """Returns once the weights are loaded, on the new thread: torch and CUDA keep state for each thread."""
        self._death: str | None = None
        self._pid = os.getpid()
        self.step_sizes = Counter[int]()
        self._inbox: queue.SimpleQueue[tuple[Command, RequestState] | None] = queue.SimpleQueue()
        self._door = threading.Lock()  # nothing is added after the last look at the inbox
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(load_core, loaded), name="tonnage-engine", daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except KeyboardInterrupt:
            self._inbox.put(None)
            raise

    @property
    def death(self) -> str | None:
        """Why the engine has stopped, or cannot be used from this process."""
        return self._death if os.getpid() == self._pid else FORKED

    def add(self, request: RequestState) -> None:
        if os.getpid() != self._pid:  # before any lock, which may have been held at the fork
            raise EngineDeadError(FORKED)
        with self._door:
            if self.death is not None:
                request.claim.release()
                raise EngineDeadError(self.death)
            self._inbox.put(("add", request))

    def abort(self, request: RequestState) -> None:
        self._inbox.put(("abort", request))

    def close(self, request: RequestState) -> None:
        """Abort, and return the leases once the core has let go. Finalizers call this, so it must not block."""
        if os.getpid() != self._pid:
            return
        if request.metrics.finished_time is not None:
            request.claim.release()
        self._inbox.put(("close", request))  # in any case: a held request may be waiting for the room
        if self.death is not None:
            request.claim.release()

    def stop(self) -> None:
        """Fail the open requests and free the model. Waits for the step in progress."""
        self._inbox.put(None)
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, load_core: Callable[[], Core], loaded: Future[None]) -> None:
        try:
            loop = RequestTracker(load_core())
            self.stats = loop.stats()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            self._serve(loop)
            death = "the engine has been shut down"
        except EngineDeadError as error:
            logger.error("The engine has stopped: %s", error)
            death = f"the engine has stopped: {error}"
        except BaseException as error:
            logger.exception("The engine has stopped")
            death = f"the engine has stopped: {type(error).__name__}: {error}"
        with self._door:
            self._death = death
        left = [message for _ in range(self._inbox.qsize()) if (message := self._inbox.get()) is not None]
        for request in (request for command, request in left if command == "add"):
            loop.add(request)
        ended = loop.close(death) + [request for _, request in left]
        for request in ended:
            request.claim.release()
        _wake(ended)

    def _serve(self, loop: RequestTracker) -> None:
        while True:
            if loop.has_work():
                self._publish(loop, loop.step())
                self.step_sizes[self.stats.last_step_tokens] += 1
                count = self._inbox.qsize()
            else:
                count = max(1, self._inbox.qsize())  # idle, so block for a command
            if count and not self._obey(loop, count):
                return

    def _obey(self, loop: RequestTracker, count: int) -> bool:
        """Carry out `count` commands. Returns False when told to stop."""
        ended = []
        try:
            for _ in range(count):
                try:
                    message = self._inbox.get(timeout=_IDLE_SECONDS)
                except queue.Empty:
                    break
                if message is None:
                    return False
                command, request = message
                if command == "add":
                    loop.add(request)
                    continue
                loop.abort(request)
                ended.append(request)
                if command == "close":
                    request.claim.release()
            loop.start_held()
            return True
        finally:
            self._publish(loop, ended)

    def _publish(self, loop: RequestTracker, news: list[RequestState]) -> None:
        self.stats = loop.stats()
        _wake(news)


def _wake(requests: Iterable[RequestState]) -> None:
    """One call to each event loop, however many of its readers have news."""
    waiters: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for request in requests:
        waiter = request.waiter
        if waiter is not None and (request.ended or request.params.output_kind is not RequestOutputKind.FINAL_ONLY):
            waiters[waiter.get_loop()].append(waiter)
    for event_loop, batch in waiters.items():
        with contextlib.suppress(RuntimeError):  # that event loop has been closed
            event_loop.call_soon_threadsafe(_resolve, batch)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
