"""The engine loop: an engine core that is driven by messages, and the thread that runs it."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol

from tonnage.core.errors import EngineDeadError
from tonnage.core.sequences import Core, EngineStats, SequenceOutput
from tonnage.engine.loop.grammar_queue import GrammarQueue
from tonnage.engine.loop.messages import Add, AddWithGrammar, Command, GrowLease, LoopMessage, LoopOutputs, LoopStopped
from tonnage.text.tokenizer.base import Tokenizer

logger = logging.getLogger("tonnage")

_IDLE_SECONDS = 1  # how often an idle engine looks whether a rank has died


class EngineLoop:
    """An engine core behind the message protocol. LLMEngine calls it directly, and LoopThread runs it by itself."""

    def __init__(self, core: Core, grammars: GrammarQueue) -> None:
        self._core = core
        self._grammars = grammars
        self._num_added = 0

    def apply(self, commands: Iterable[Command]) -> LoopOutputs:
        outputs = self._add_compiled()
        for command in commands:
            if isinstance(command, Add):
                self._core.add(command.seq_input)
                self._num_added += 1
            elif isinstance(command, AddWithGrammar):
                self._grammars.add(command)
                outputs += self._add_compiled()
            elif not self._grammars.abort(command.seq_id):
                self._core.abort(command.seq_id)
                outputs.append(SequenceOutput(command.seq_id, finish_reason="abort"))
        return LoopOutputs(outputs, self._core.stats(), self._num_added)

    def has_work(self) -> bool:
        return self._core.has_work()

    def step(self) -> LoopOutputs:
        started = time.time()
        outputs = self._core.step()
        step_times = (started, time.time())
        return LoopOutputs(outputs, self._core.stats(), self._num_added, step_times)

    def close(self) -> None:
        """Free the model. The core may be broken, so this never raises."""
        try:
            self._grammars.close()
            self._core.close()
        except Exception:
            logger.exception("The engine did not close cleanly")

    def _add_compiled(self) -> list[SequenceOutput]:
        """Start the sequences whose grammars are ready. Returns the outputs of those that have ended meanwhile."""
        ready, ended = self._grammars.take_compiled()
        for seq_input in ready:
            self._core.add(seq_input)
        self._num_added += len(ready) + len(ended)
        return ended


class Loop(Protocol):
    """An engine loop that runs by itself. None of its methods blocks.

    Commands and answers go in through them, and messages come out through the function that it was started with.
    """

    first_stats: EngineStats

    @property
    def pids(self) -> Sequence[int]:
        """Of the processes that it runs in, besides this one."""

    def send(self, commands: list[Command]) -> None: ...

    def acknowledge_step(self) -> None:
        """The front end has recorded a step's outputs."""

    def answer_lease(self, granted: bool) -> None: ...

    def stop(self) -> None:
        """The loop ends after the step in progress, whose outputs need not be acknowledged."""

    def threads(self) -> list[threading.Thread]:
        """Those in this process. They end once the loop has freed the model."""


StartLoop = Callable[[Callable[[LoopMessage], None]], Loop]  # returns once the weights are loaded


class LoopThread:
    """A `Loop` on a thread of its own."""

    pids = ()

    def __init__(
        self, load_core: Callable[[], Core], tokenizer: Tokenizer, emit: Callable[[LoopMessage], None]
    ) -> None:
        """Returns once the weights are loaded, on the new thread: torch and CUDA keep state for each thread."""
        self._emit = emit
        self._inbox: queue.SimpleQueue[list[Command] | None] = queue.SimpleQueue()
        # The loop runs one step ahead of the front end and no more, so outputs never pile up outside their leases.
        self._credits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._credits.put(None)
        self._lease_answers: queue.SimpleQueue[bool | None] = queue.SimpleQueue()
        self._grammars = GrammarQueue(tokenizer, self._grow_lease, wake=lambda: self.send([]))
        loaded: Future[EngineStats] = Future()
        self.thread = threading.Thread(target=self._run, args=(load_core, loaded), name="tonnage-engine", daemon=True)
        self.thread.start()
        try:
            self.first_stats = loaded.result()
        except KeyboardInterrupt:
            self.stop()
            raise

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    def acknowledge_step(self) -> None:
        self._credits.put(None)

    def answer_lease(self, granted: bool) -> None:
        self._lease_answers.put(granted)

    def stop(self) -> None:
        self._inbox.put(None)
        self._credits.put(None)
        self._lease_answers.put(None)

    def threads(self) -> list[threading.Thread]:
        return [self.thread]

    def _grow_lease(self, request: GrowLease) -> bool:
        self._emit(request)
        granted = self._lease_answers.get()
        if granted is None:  # stopping, so later requests get no answer either
            self._lease_answers.put(None)
        return bool(granted)

    def _run(self, load_core: Callable[[], Core], loaded: Future[EngineStats]) -> None:
        try:
            loop = EngineLoop(load_core(), self._grammars)
            loaded.set_result(loop.apply([]).stats)
        except BaseException as error:
            loaded.set_exception(error)
            return
        try:
            while self._apply_commands(loop):
                if loop.has_work():
                    self._step(loop)
            reason = "the engine has been shut down"
        except BaseException as error:
            reason = log_death(error)
        self._emit(LoopStopped(reason))
        loop.close()

    def _step(self, loop: EngineLoop) -> None:
        outputs = loop.step()
        self._credits.get()
        self._emit(outputs)

    def _apply_commands(self, loop: EngineLoop) -> bool:
        """Apply all that have come. An idle loop waits for one. Returns False when told to stop."""
        count = self._inbox.qsize()
        if not count and loop.has_work():
            return True
        commands: list[Command] = []
        for _ in range(max(1, count)):
            try:
                message = self._inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                break
            if message is None:
                return False
            commands += message
        self._emit(loop.apply(commands))
        return True


def log_death(error: BaseException) -> str:
    """Log the error that has stopped the engine. Returns the reason that its requests are given."""
    if isinstance(error, EngineDeadError):
        logger.error("The engine has stopped: %s", error)
        return f"the engine has stopped: {error}"
    logger.error("The engine has stopped", exc_info=error)
    return f"the engine has stopped: {type(error).__name__}: {error}"
