"""vLLM's LLMEngine: the caller adds requests and drives the steps."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.api.pooling_params import PoolingParams
from tonnage.core.api.prompts import Prompt
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.errors import EngineDeadError, InputError
from tonnage.core.process import FORKED, deferred_signals
from tonnage.core.sequences import EngineStats
from tonnage.engine.base import EngineBase
from tonnage.engine.frontend.output_processor import OutputProcessor
from tonnage.engine.frontend.request_tracker import RequestTracker
from tonnage.engine.inputs.processor import ProcessedInput, Submission
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.engine.loop.engine_loop import EngineLoop
from tonnage.engine.loop.grammar_queue import GrammarQueue


class LLMEngine(EngineBase):
    """The synchronous engine, whose loop runs on the caller's thread.

    Calls from several threads take turns. Ctrl-C takes effect when the call ends, so the engine stays usable.
    """

    def __init__(self, model: ServedModel) -> None:
        if model.config.transcribes:
            raise model.config.refusal("generate", "LLM")
        if model.args.seed is None:  # a script repeats its results, as in vLLM
            model = dataclasses.replace(model, args=dataclasses.replace(model.args, seed=0))
        super().__init__(model)
        self.failed_request_id: str | None = None  # whose error the last `step` raised
        core = model.load_core()
        self._tracker = RequestTracker(core.stats())
        self._loop = EngineLoop(core, GrammarQueue(model.tokenizer, self._tracker.grow_lease))
        self._output_processors: dict[str, OutputProcessor] = {}
        self._unread: dict[str, OutputProcessor] = {}  # those with news that has not been read yet
        self._outputs: dict[str, list[Any]] = {}  # read, and kept for the next `step` if Ctrl-C ends this one
        self._death: str | None = None
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> None:
        """Raises InputError for a bad request, and OverloadedError when the queue is full: step, then try again."""
        processed = self.process(Submission(prompt, params, priority, lora_request=lora_request))
        self.add_processed(request_id, processed, arrival_time)

    def process(self, asked: Submission) -> ProcessedInput:
        """The first half of `add_request`: check, tokenize, and compile a grammar."""
        with self._exclusive():
            processed: ProcessedInput = self._processor.compile(self._processor.process(asked))
        return processed

    def add_processed(self, request_id: str, processed: ProcessedInput, arrival_time: float | None = None) -> None:
        """The second half: admit."""
        with self._exclusive():
            self.check_health()
            if request_id in self._output_processors:
                raise InputError(f"request_id {request_id!r} is already in use", "request_id")
            request = self._processor.admit(processed, request_id, arrival_time or time.time())
            self._output_processors[request_id] = OutputProcessor(request, self.tokenizer)
            self._tracker.add(request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop these requests; they give no further output."""
        with self._exclusive():
            for request_id in [request_ids] if isinstance(request_ids, str) else list(request_ids):
                self._outputs.pop(request_id, None)
                self._drop(request_id)
            self._send_commands()

    def has_unfinished_requests(self) -> bool:
        return bool(self._output_processors or self._outputs)

    def get_num_unfinished_requests(self) -> int:
        with self._exclusive():
            return len(self._output_processors) + sum(
                request_id not in self._output_processors for request_id in self._outputs
            )

    def step(self) -> list[Any]:
        """Run one step, and return a RequestOutput for each request that has news; a PoolingRequestOutput, if it pools.

        If a request fails by itself, as on a full disk, its error is raised; the others go on at the next call.
        """
        self.check_health()
        with self._lock:
            with deferred_signals():
                self._run_step()
                self._read_news()
            outputs = [output for each in self._outputs.values() for output in each]
            self._outputs = {}
            return outputs

    def stats(self) -> EngineStats:
        with self._exclusive():
            self._tracker.receive(self._loop.apply([]))
            return self._tracker.stats()

    def check_health(self) -> None:
        if os.getpid() != self._pid:
            raise EngineDeadError(FORKED)
        if self._death is not None:
            raise EngineDeadError(self._death)

    def shutdown(self) -> None:
        """Drop the open requests and free the model. In a forked child it does nothing."""
        if os.getpid() == self._pid:
            with self._exclusive():
                self._die("the engine has been shut down")

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """A block that neither another thread nor Ctrl-C can break into."""
        if os.getpid() != self._pid:  # before the lock, which may have been held at the fork
            raise EngineDeadError(FORKED)
        with self._lock, deferred_signals():
            yield

    def _run_step(self) -> None:
        self.check_health()
        self.failed_request_id = None
        try:
            self._tracker.start_held()
            self._send_commands()
            if self._loop.has_work():
                self._tracker.receive(self._loop.step())
                self._tracker.start_held()
                self._send_commands()
        except Exception as error:
            self._die(f"the engine has stopped: {type(error).__name__}: {error}")
            raise EngineDeadError(self._death) from error
        except BaseException as error:
            self._die(f"the engine has stopped: {type(error).__name__} in the middle of a step; create a new engine")
            raise

    def _send_commands(self) -> None:
        """The loop answers at once, so an aborted request has ended when this returns."""
        if commands := self._tracker.take_commands():
            self._tracker.receive(self._loop.apply(commands))
        for request in self._tracker.take_news():
            if not request.is_closed:
                self._unread[request.request_id] = self._output_processors[request.request_id]

    def _read_news(self) -> None:
        for request_id, processor in self._unread.items():
            if processor.request.error is not None:
                self.failed_request_id = request_id
                self._drop(request_id)
                raise processor.request.error
        for request_id, processor in list(self._unread.items()):
            request = processor.request
            outputs: list[Any] = list(iter(processor.pull, None))
            if request.batch and processor.done:
                outputs = [request.batch.output(request_id)]
            if outputs:
                self._outputs.setdefault(request_id, []).extend(outputs)
            del self._unread[request_id]
            if processor.done:
                self._drop(request_id)

    def _drop(self, request_id: str) -> None:
        self._unread.pop(request_id, None)
        if (processor := self._output_processors.pop(request_id, None)) is not None:
            self._tracker.close(processor.request)

    def _die(self, reason: str) -> None:
        if self._death is None:
            self._death = reason
            self._tracker.fail_all(reason)
            self._loop.close()
            self._processor.renderer.close()
            self.abort_request([*self._output_processors, *self._outputs])
