"""vLLM's LLMEngine: the caller adds requests and drives the steps."""

import time
from collections.abc import Iterable
from typing import Any

from tonnage.core.errors import EngineDeadError, InputError
from tonnage.core.jobs import EngineStats
from tonnage.core.lora_request import LoRARequest
from tonnage.core.pooling_params import PoolingParams
from tonnage.core.prompts import Prompt
from tonnage.core.sampling_params import SamplingParams
from tonnage.engine.front import EngineFront
from tonnage.engine.intake import Draft, Submission
from tonnage.engine.reader import Reader
from tonnage.engine.request_loop import RequestLoop
from tonnage.engine.served_model import ServedModel


class LLMEngine(EngineFront):
    """For one thread at a time."""

    def __init__(self, model: ServedModel) -> None:
        if model.config.transcribes:
            raise model.config.refusal("generate", "LLM")
        super().__init__(model)
        self._loop = RequestLoop(model.load_core())
        self._readers: dict[str, Reader] = {}
        self._unread: dict[str, Reader] = {}  # those with news that `step` has not returned yet
        self._death: str | None = None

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
        draft = self.draft(Submission(prompt, params, priority, lora_request=lora_request))
        self.add_draft(request_id, draft, arrival_time)

    def draft(self, asked: Submission) -> Draft:
        """The first half of `add_request`: check, tokenize, and compile a grammar."""
        draft: Draft = self._intake.compile(self._intake.draft(asked))
        return draft

    def add_draft(self, request_id: str, draft: Draft, arrival_time: float | None = None) -> None:
        """The second half: admit."""
        self.check_health()
        if request_id in self._readers:
            raise InputError(f"request_id {request_id!r} is already in use", "request_id")
        request = self._intake.admit(draft, request_id, arrival_time or time.time())
        self._readers[request_id] = Reader(request, self.tokenizer)
        self._loop.add(request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop these requests; they give no further output."""
        for request_id in [request_ids] if isinstance(request_ids, str) else list(request_ids):
            self._unread.pop(request_id, None)
            if (reader := self._readers.pop(request_id, None)) is not None:
                self._loop.abort(reader.request)
                reader.request.claim.release()

    def has_unfinished_requests(self) -> bool:
        return bool(self._readers)

    def get_num_unfinished_requests(self) -> int:
        return len(self._readers)

    def step(self) -> list[Any]:
        """Run one step, and return a RequestOutput for each request that has news; a PoolingRequestOutput, if it pools.

        If a request fails by itself, as on a full disk, its error is raised; the others go on at the next call.
        """
        self._run_step()
        for request_id, reader in self._unread.items():
            if reader.request.error is not None:
                self.abort_request(request_id)
                raise reader.request.error
        readers, self._unread = list(self._unread.values()), {}
        outputs = [output for reader in readers for output in iter(reader.pull, None)]
        self.abort_request([output.request_id for output in outputs if output.finished])
        requests = (reader.request for reader in readers if reader.done)
        return [request.batch.output(request.request_id) for request in requests if request.batch] or outputs

    def stats(self) -> EngineStats:
        return self._loop.stats()

    def check_health(self) -> None:
        if self._death is not None:
            raise EngineDeadError(self._death)

    def shutdown(self) -> None:
        """Drop the open requests and free the model."""
        self._die("the engine has been shut down")

    def _run_step(self) -> None:
        self.check_health()
        try:
            self._loop.start_held()
            for request in self._loop.step() if self._loop.has_work() else ():
                self._unread[request.request_id] = self._readers[request.request_id]
        except Exception as error:
            self._die(f"the engine has stopped: {type(error).__name__}: {error}")
            raise EngineDeadError(self._death) from error

    def _die(self, reason: str) -> None:
        if self._death is None:
            self._death = reason
            self._loop.close(reason)
            self.abort_request(self._readers)
