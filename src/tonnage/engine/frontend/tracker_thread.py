"""The thread behind AsyncLLMEngine that records the loop's outputs (vLLM's output handler), and wakes their readers."""

import asyncio
import contextlib
import os
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from tonnage.core.api.sampling_params import RequestOutputKind
from tonnage.core.errors import EngineDeadError
from tonnage.core.process import FORKED
from tonnage.core.sequences import EngineStats
from tonnage.engine.frontend.request_state import RequestState
from tonnage.engine.frontend.request_tracker import RequestTracker
from tonnage.engine.loop.engine_loop import StartLoop, log_death
from tonnage.engine.loop.messages import GrowLease, LoopMessage, LoopOutputs, LoopStopped

Call = Callable[[], None]  # of a method of the tracker, asked for by another thread


class TrackerThread:
    """A RequestTracker on a thread of its own, connected to an engine loop. Any thread may call its methods.

    It never waits for a reader or for a step.
    """

    stats: EngineStats  # replaced after every step and command

    def __init__(self, start_loop: StartLoop) -> None:
        """Returns once the weights are loaded."""
        self.step_sizes = Counter[int]()
        self._death: str | None = None
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Call | LoopMessage] = queue.SimpleQueue()
        self._door = threading.Lock()  # nothing is added after the last look at the inbox
        self._loop = start_loop(self._inbox.put)
        self.loop_pids = self._loop.pids
        self.stats = self._loop.first_stats
        self._tracker = RequestTracker(self.stats)
        self._thread = threading.Thread(target=self._run, name="tonnage-outputs", daemon=True)
        self._thread.start()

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
            self._inbox.put(partial(self._tracker.add, request))

    def abort(self, request: RequestState) -> None:
        self._inbox.put(partial(self._tracker.abort, request))

    def abort_ids(self, request_ids: Iterable[str]) -> None:
        self._inbox.put(partial(self._tracker.abort_ids, request_ids))

    def close(self, request: RequestState) -> None:
        """Abort, and return the leases once the loop has let go. Finalizers call this, so it must not block."""
        if os.getpid() != self._pid:
            return
        if request.metrics.finished_time is not None:
            request.claim.release()
        self._inbox.put(partial(self._tracker.close, request))  # in any case: a held request may want the room
        if self.death is not None:
            request.claim.release()

    def stop(self) -> None:
        """Fail the open requests and free the model. Waits for the step in progress."""
        self._loop.stop()
        threads = (*self._loop.threads(), self._thread)
        if os.getpid() == self._pid and threading.current_thread() not in threads:
            for thread in threads:
                thread.join()

    def _run(self) -> None:
        try:
            death = None
            while death is None:
                death = self._handle_inbox()
        except BaseException as error:
            death = log_death(error)
            self._loop.stop()
        with self._door:
            self._death = death
        for _ in range(self._inbox.qsize()):
            message = self._inbox.get()
            if callable(message):
                message()
        self._tracker.fail_all(death)
        _wake(self._tracker.take_news())

    def _handle_inbox(self) -> str | None:
        """Wait for a message, and handle all that have come. Returns why the loop has stopped, if it has."""
        tracker = self._tracker
        for _ in range(max(1, self._inbox.qsize())):
            message = self._inbox.get()
            if isinstance(message, LoopStopped):
                return message.reason
            if isinstance(message, LoopOutputs):
                tracker.receive(message)
                if message.step_times:
                    self.step_sizes[message.stats.last_step_tokens] += 1
                    self._loop.acknowledge_step()
            elif isinstance(message, GrowLease):
                self._loop.answer_lease(tracker.grow_lease(message))
            else:
                message()
        tracker.start_held()
        if commands := tracker.take_commands():
            self._loop.send(commands)
        self.stats = tracker.stats()
        _wake(tracker.take_news())
        return None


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
