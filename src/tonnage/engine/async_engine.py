"""vLLM's AsyncLLMEngine."""

import asyncio
import functools
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tonnage.core.errors import EngineDeadError
from tonnage.core.jobs import EngineStats
from tonnage.core.lora_request import LoRARequest
from tonnage.core.outputs import RequestOutput
from tonnage.core.pooling_outputs import PoolingOutput, PoolingRequestOutput
from tonnage.core.pooling_params import PoolingParams, with_tokenization
from tonnage.core.prompts import Prompt
from tonnage.core.reply_layout import ReplyLayout
from tonnage.core.sampling_params import SamplingParams
from tonnage.engine.engine_thread import EngineThread
from tonnage.engine.front import EngineFront
from tonnage.engine.intake import Draft, Submission
from tonnage.engine.prompt_encoder import Side
from tonnage.engine.reader import Reader
from tonnage.engine.served_model import ModelConfig, ServedModel

if TYPE_CHECKING:
    from tonnage.engine.pooling_intake import Inputs
    from tonnage.engine.speech_intake import Audio

T = TypeVar("T")


class RequestHandle:
    """An accepted request: iterate over its outputs, then close it. Until then it holds its part of the reserve."""

    def __init__(self, engine: "AsyncLLMEngine", reader: Reader) -> None:
        self._engine = engine  # which must outlive its requests
        self._reader = reader
        self._request = request = reader.request
        self._closer = weakref.finalize(self, engine._thread.close, request)
        self.request_id = request.request_id
        self.prompt = request.text
        self.prompt_token_ids: Sequence[int] = request.prompt  # an array, not a list
        self.max_tokens = request.choices[0].job.max_tokens  # after the cut to the context
        self.metrics = request.metrics
        self.batch = request.batch  # a pooling request's results are here once its one output has come

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while self._closer.alive and not self._reader.done:
            # The waiter is in place before the look for news, so none can arrive unannounced in between.
            self._request.waiter = waiter = asyncio.get_running_loop().create_future()
            try:
                if (output := self._reader.pull()) is not None:
                    return output
                await waiter
            finally:
                self._request.waiter = None
        raise StopAsyncIteration

    def make_room_for(self, later: "RequestHandle") -> None:
        """For a caller that keeps this finished request until `later` ends, which may be waiting for its room."""
        if not later._request.claim.has_started:
            self._request.claim.vacate()
            self._engine._thread.abort(self._request)  # it has ended, so this only wakes the loop

    def close(self) -> None:
        """Abort the request if it is still running, and return its lease. Safe to repeat, and from any thread."""
        self._closer()


class AsyncLLMEngine(EngineFront):
    """The loop runs on a thread of its own. The engine belongs to no event loop, and may be used from several."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._thread = EngineThread(model.load_core)
        # One thread for all text work: it keeps arrivals in order, and the tokenizer's scratch space single.
        self._text_worker = ThreadPoolExecutor(1, thread_name_prefix="tonnage-text")
        self._grammar_worker = ThreadPoolExecutor(1, thread_name_prefix="tonnage-grammar")  # holds up no other request
        self._compiling: dict[threading.Event, str] = {}  # request ids, each under an event that `abort` sets
        self._handles: weakref.WeakSet[RequestHandle] = weakref.WeakSet()
        self._handles_lock = threading.Lock()
        self._stopper = weakref.finalize(self, self._thread.stop)

    async def submit(
        self,
        prompt: "Prompt | Inputs | Audio",
        params: SamplingParams | PoolingParams,
        request_id: str,
        priority: int = 0,
        *,
        add_special_tokens: bool = True,
        truncation_side: Side | None = None,
        lora_request: LoRARequest | None = None,
        layout: ReplyLayout | None = None,
    ) -> RequestHandle:
        """Check, tokenize and admit a request. InputError and OverloadedError come from here, before any output."""
        arrival_time = time.time()
        aborted = threading.Event()
        asked = Submission(prompt, params, priority, add_special_tokens, truncation_side, lora_request, layout)
        make_draft = functools.partial(self._intake.draft, asked)

        def accept(draft: Draft) -> RequestHandle:
            request = self._intake.admit(self._intake.compile(draft), request_id, arrival_time)
            handle = RequestHandle(self, Reader(request, self.tokenizer))
            with self._handles_lock:
                self._handles.add(handle)
                self._thread.add(request)
                if aborted.is_set():
                    self._thread.abort(request)
            return handle

        await self.check_health()
        if not (isinstance(params, SamplingParams) and (params.is_constrained or (layout and layout.rules))):
            return await _handle_from(self._text_worker, lambda: accept(make_draft()))
        self._compiling[aborted] = request_id
        try:
            return await _handle_from(self._grammar_worker, functools.partial(accept, await self._off_loop(make_draft)))
        finally:
            del self._compiling[aborted]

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
        await self._off_loop(lambda: None)  # a request that is still being tokenized gets its handle first
        with self._handles_lock:
            for aborted, compiling_id in self._compiling.copy().items():
                if compiling_id in wanted:
                    aborted.set()
            handles = [handle for handle in self._handles if handle.request_id in wanted]
        for handle in handles:
            self._thread.abort(handle._request)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Check an adapter ahead of its first request, holding up no other."""
        return bool(await asyncio.to_thread(self._intake.adapter, lora_request))

    async def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str | Sequence[int]:
        """`chat_template.render`, off the event loop. Submit the result with `add_special_tokens=False`."""
        return await self._off_loop(lambda: self._intake.encoder.render_chat(self.chat_template, messages, options))

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> Sequence[int]:
        """Encode off the event loop and inside the reserve. The text may be longer than the context."""
        return await self._off_loop(functools.partial(self._intake.encoder.tokenize, text, add_special_tokens))

    async def expand(self, prompt: Prompt, *, add_special_tokens: bool) -> Sequence[int]:
        """The tokens of a prompt that has images."""
        return (
            await self._off_loop(lambda: self._intake.encoder.encode(prompt, add_special_tokens, None, "left"))
        ).tokens

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._off_loop(functools.partial(self._intake.encoder.detokenize, tokens))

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

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._text_worker.submit(work))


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
