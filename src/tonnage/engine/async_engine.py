"""vLLM's AsyncLLMEngine: requests are submitted from asyncio, and their outputs are streamed."""

import asyncio
import contextlib
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.api.outputs import RequestOutput
from tonnage.core.api.pooling_outputs import PoolingOutput, PoolingRequestOutput
from tonnage.core.api.pooling_params import PoolingParams, with_tokenization
from tonnage.core.api.prompts import Prompt
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.errors import EngineDeadError
from tonnage.core.process import ResidentBytes, resident_bytes
from tonnage.core.sequences import EngineStats
from tonnage.engine.base import EngineBase
from tonnage.engine.frontend.output_processor import OutputProcessor
from tonnage.engine.frontend.tracker_thread import TrackerThread
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.engine.inputs.lanes import SLOW_THREADS, Lanes, TooSlowError, is_small
from tonnage.engine.inputs.processor import ProcessedInput, Submission
from tonnage.engine.inputs.prompt_encoder import Side
from tonnage.engine.inputs.served_model import ModelConfig, ServedModel
from tonnage.engine.loop.engine_loop import LoopThread
from tonnage.text.chat.messages import ChatInput
from tonnage.text.reply_plan import ReplyPlan

if TYPE_CHECKING:
    from tonnage.engine.inputs.pooling import Inputs
    from tonnage.engine.inputs.speech import Audio


class RequestHandle:
    """An accepted request: iterate over its outputs, then close it. Until then it holds its part of the reserve."""

    def __init__(
        self, engine: "AsyncLLMEngine", output_processor: OutputProcessor, reply_plan: ReplyPlan | None
    ) -> None:
        self._engine = engine  # which must outlive its requests
        self._output_processor = output_processor
        self._request = request = output_processor.request
        self._closer = weakref.finalize(self, engine._thread.close, request)
        self.request_id = request.request_id
        self.prompt = request.text
        self.prompt_token_ids: Sequence[int] = request.prompt  # an array, not a list
        self.max_tokens = request.max_tokens  # after the cut to the context
        self.metrics = request.metrics
        self.reply_plan = reply_plan
        self.batch = request.batch  # a pooling request's results are here once its one output has come

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while self._closer.alive and not self._output_processor.done:
            # The waiter is in place before the look for news, so none can arrive unannounced in between.
            self._request.waiter = waiter = asyncio.get_running_loop().create_future()
            try:
                if (output := self._output_processor.pull()) is not None:
                    return output
                await waiter
            finally:
                self._request.waiter = None
        raise StopAsyncIteration

    def make_room_for(self, later: "RequestHandle") -> None:
        """For a caller that keeps this finished request until `later` ends, which may be waiting for its room."""
        if not later._request.claim.has_started:
            self._request.claim.vacate()
            self._engine._thread.abort(self._request)  # it has ended, so this only wakes the tracker

    def close(self) -> None:
        """Abort the request if it is still running, and return its lease. Safe to repeat, and from any thread."""
        self._closer()


class AsyncLLMEngine(EngineBase):
    """The engine for asyncio, whose loop has a thread or a process of its own. Several event loops may use it."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._thread = TrackerThread(
            model.start_loop or functools.partial(LoopThread, model.load_core, model.tokenizer)
        )
        self._lanes = Lanes(self.reserve)
        self._grammar_workers = ThreadPoolExecutor(SLOW_THREADS, thread_name_prefix="tonnage-grammar")
        self._arriving: dict[str, set[threading.Event]] = {}  # by id, for requests that the tracker does not have yet
        self._arriving_lock = threading.Lock()
        self._stopper = weakref.finalize(self, self._thread.stop)

    async def submit(
        self,
        prompt: "Prompt | ChatPrompt | Inputs | Audio",
        params: SamplingParams | PoolingParams,
        request_id: str,
        priority: int = 0,
        *,
        add_special_tokens: bool = True,
        truncation_side: Side | None = None,
        lora_request: LoRARequest | None = None,
    ) -> RequestHandle:
        """Check, render, tokenize and admit a request. InputError and OverloadedError come before any output."""
        arrival_time = time.time()
        asked = Submission(prompt, params, priority, add_special_tokens, truncation_side, lora_request)

        def process(quickly: bool) -> ProcessedInput:
            processed: ProcessedInput = self._processor.process(dataclasses.replace(asked, quickly=quickly))
            return processed

        def accept(processed: ProcessedInput) -> RequestHandle:
            request = self._processor.admit(self._processor.compile(processed), request_id, arrival_time)
            handle = RequestHandle(self, OutputProcessor(request, self.tokenizer), processed.reply_plan)
            self._thread.add(request)
            if aborted.is_set():  # `abort` sets this before it asks the tracker, so one of the two finds the request
                self._thread.abort(request)
            return handle

        await self.check_health()
        quickly, has_grammar = _is_quick(asked), _has_grammar(asked)
        with self._arrival(request_id) as aborted:
            if has_grammar:  # compiling can take seconds, so it has threads of its own
                processed = await self._lanes.run(process, quickly)
                return await _handle_from(self._grammar_workers, lambda: accept(processed))
            if quickly:
                with contextlib.suppress(TooSlowError):
                    return await _handle_from(self._lanes.quick, lambda: accept(process(True)))
            return await _handle_from(self._lanes.slow, lambda: accept(self._lanes.run_slowly(process)))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs of the kind that `output_kind` names. Cancelling or closing the generator aborts."""
        handle = await self.submit(prompt, sampling_params, request_id, priority, lora_request=lora_request)
        try:
            async for output in handle:
                yield output
        finally:
            handle.close()

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yield a pooling model's one output; none if the request is aborted."""
        params, adds = with_tokenization(pooling_params, None, truncate_prompt_tokens, tokenization_kwargs)
        handle = await self.submit(
            prompt, params, request_id, priority, add_special_tokens=adds, lora_request=lora_request
        )
        try:
            async for _ in handle:
                if handle.batch and handle.batch.is_complete:
                    yield handle.batch.output(request_id)
        finally:
            handle.close()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests at the next step; each yields a last output whose finish reason is "abort"."""
        wanted = {request_id} if isinstance(request_id, str) else set(request_id)
        await asyncio.sleep(0)  # a task that was created just before this call submits its request first
        with self._arriving_lock:
            for each_id in wanted:
                for aborted in self._arriving.get(each_id, ()):
                    aborted.set()
        self._thread.abort_ids(wanted)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Check an adapter ahead of its first request, holding up no other."""
        return bool(await asyncio.to_thread(self._processor.adapter, lora_request))

    async def render_chat(self, chat: ChatInput) -> str | Sequence[int]:
        """A conversation's prompt, for `tokenize` or `submit`. It holds its special tokens already."""
        return await self._lanes.run(functools.partial(self._processor.renderer.render, chat), _is_small_chat(chat))

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> Sequence[int]:
        """Encode off the event loop and inside the reserve. The text may be longer than the context."""
        return await self._lanes.run(
            lambda _: self._processor.encoder.tokenize(text, add_special_tokens), is_small(text)
        )

    async def expand(self, prompt: Prompt, *, add_special_tokens: bool) -> Sequence[int]:
        """The tokens of a prompt that has images."""
        encode = self._processor.encoder.encode
        return await self._lanes.run(lambda _: encode(prompt, add_special_tokens, None, "left").tokens, False)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._lanes.run(lambda _: self._processor.encoder.detokenize(tokens), is_small(tokens))

    async def check_health(self) -> None:
        if self._thread.death is not None:
            raise EngineDeadError(self._thread.death)

    @property
    def errored(self) -> bool:
        return self._thread.death is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    def stats(self) -> EngineStats:
        """As of the last step or abort. Safe from any thread."""
        return self._thread.stats

    def resident_bytes(self) -> ResidentBytes:
        """Of this process, the loop's, and those that render for it. The ranks' are in `stats`."""
        each = [resident_bytes(pid) for pid in (None, *self._thread.loop_pids, *self._processor.renderer.pids())]
        return ResidentBytes(sum(one.now for one in each), sum(one.peak for one in each))

    def step_sizes(self) -> Mapping[int, int]:
        """How many steps have run with each number of tokens."""
        return dict(self._thread.step_sizes)

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_config.supported_tasks

    def shutdown(self) -> None:
        """Fail the open requests with EngineDeadError and free the model. Waits for the step in progress."""
        self._stopper()
        self._processor.renderer.close()

    @contextlib.contextmanager
    def _arrival(self, request_id: str) -> Iterator[threading.Event]:
        """An event that `abort` sets, for as long as the request is on its way to the tracker."""
        aborted = threading.Event()
        with self._arriving_lock:
            self._arriving.setdefault(request_id, set()).add(aborted)
        try:
            yield aborted
        finally:
            with self._arriving_lock:
                self._arriving[request_id].remove(aborted)
                if not self._arriving[request_id]:
                    del self._arriving[request_id]


def _is_quick(asked: Submission) -> bool:
    if isinstance(asked.params, SamplingParams) and not is_small(asked.params.bad_words):  # they are tokenized
        return False
    prompt = asked.prompt
    return _is_small_chat(prompt.chat) if isinstance(prompt, ChatPrompt) else is_small(prompt)


def _is_small_chat(chat: ChatInput) -> bool:
    return chat.template is None and is_small([chat.messages, chat.tools, chat.documents, chat.variables])


def _has_grammar(asked: Submission) -> bool:
    choice = asked.prompt.tool_choice if isinstance(asked.prompt, ChatPrompt) else None
    return isinstance(asked.params, SamplingParams) and (
        asked.params.is_constrained or bool(choice and choice.is_forced)
    )


async def _handle_from(worker: ThreadPoolExecutor, accept: Callable[[], RequestHandle]) -> RequestHandle:
    accepted = worker.submit(accept)
    try:
        return await asyncio.wrap_future(accepted)
    except asyncio.CancelledError:
        accepted.add_done_callback(_close_unwanted)
        raise
    finally:
        del accepted  # an error's traceback holds this frame, and the future holds the error


def _close_unwanted(accepted: Future[RequestHandle]) -> None:
    if not accepted.cancelled() and accepted.exception() is None:
        accepted.result().close()
