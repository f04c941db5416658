"""Requests on top of the core's sequences: start them, record each step, end them. For one thread at a time."""

import dataclasses
import itertools
import logging
import time
from bisect import bisect_left, insort

from tonnage.core.errors import EngineDeadError, InputError, TonnageError
from tonnage.core.sequences import Core, EngineStats, SequenceInput, SequenceOutput
from tonnage.engine.frontend.request_state import Choice, RequestState

logger = logging.getLogger("tonnage")


class RequestTracker:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._owners: dict[SequenceInput, tuple[RequestState, Choice]] = {}
        self._held: list[RequestState] = []  # those that wait for room for their output, in order
        self._held_order: dict[RequestState, tuple[int, int]] = {}  # their priorities and arrivals
        self._held_seqs = 0
        self._arrivals = itertools.count()

    def add(self, request: RequestState) -> None:
        self._held_order[request] = (request.priority, next(self._arrivals))
        insort(self._held, request, key=self._held_order.__getitem__)
        self._held_seqs += len(request.choices)

    def abort(self, request: RequestState, error: Exception | None = None) -> None:
        """End a request early. Its reader gets `error`, or else a last output whose finish reason is "abort"."""
        if request.ended:
            return
        request.error = error
        if request in self._held_order:
            self._forget_held(request)
        for choice in request.choices:
            if choice.finish_reason is None:
                if choice.input in self._owners:
                    self._core.abort(choice.input)
                self._finish(request, choice, "abort")

    def start_held(self) -> None:
        """Start the held requests that there is now room for, in order, so that a large one is not starved."""
        while self._held and self._held[0].claim.try_start():
            request = self._held[0]
            self._forget_held(request)
            self._owners.update((choice.input, (request, choice)) for choice in request.choices)
            for choice in request.choices:
                self._core.add(choice.input)

    def has_work(self) -> bool:
        return self._core.has_work()

    def step(self) -> list[RequestState]:
        """Run one step. Returns the requests that have news, one for each of their sequences that does."""
        started = time.time()
        outputs = self._core.step()
        now, news = time.time(), []
        for output in outputs:
            if (owner := self._owners.get(output.input)) is not None and self._record(*owner, output, started, now):
                news.append(owner[0])
        self.start_held()
        return news

    def stats(self) -> EngineStats:
        stats = self._core.stats()
        return dataclasses.replace(stats, waiting=stats.waiting + self._held_seqs) if self._held_seqs else stats

    def close(self, reason: str) -> list[RequestState]:
        """Fail every open request, and return them. The core may be broken, so it is asked for nothing but to close."""
        requests = [*dict.fromkeys(request for request, _ in self._owners.values()), *self._held]
        self._owners.clear()
        for request in requests:
            self.abort(request, EngineDeadError(reason))
        try:
            self._core.close()
        except Exception:
            logger.exception("The engine did not close cleanly")
        return requests

    def _record(
        self, request: RequestState, choice: Choice, output: SequenceOutput, started: float, now: float
    ) -> bool:
        metrics = request.metrics
        if metrics.first_scheduled_time is None:
            metrics.first_scheduled_time = started
        if output.error is not None:
            self.abort(request, output.error)
            return True
        if request.batch is not None and output.states is not None:
            try:
                request.batch.record(output, output.states)
            except TonnageError as error:
                self.abort(request, error.with_traceback(None))
                return True
            if (seq_input := request.batch.next_input(request.priority)) is not None:
                self._owners[seq_input], choice.input = self._owners.pop(output.input), seq_input
                self._core.add(seq_input)
                return False
        if choice is request.choices[0] and not choice.tokens:
            request.cached_tokens = max(request.cached_tokens, output.cached_tokens)
            if request.prompt_logprobs is not None:
                for row in output.prompt_logprobs:
                    request.prompt_logprobs.append(row)
        if output.token is not None:
            metrics.last_token_time = now
            if metrics.first_token_time is None:
                metrics.first_token_time = now
                request.claim.prefilled()
        try:
            finish_reason = choice.record(output, request.params)
        except InputError as error:
            self.abort(request, error.with_traceback(None))
            return True
        if finish_reason is not None:
            if output.finish_reason is None:  # a stop string or the end of a grammar, which the core cannot see
                self._core.abort(choice.input)
            self._finish(request, choice, finish_reason)
        return output.token is not None or finish_reason is not None

    def _finish(self, request: RequestState, choice: Choice, reason: str) -> None:
        """The last finish reason is published after the times and leases are settled, since a reader may act on it."""
        self._owners.pop(choice.input, None)
        if constraint := choice.input.sampling.constraint:
            constraint.close()
        request.open_choices -= 1
        if not request.open_choices:
            request.claim.finished(sum(len(each.tokens) for each in request.choices))
            request.metrics.finished_time = time.time()  # from here on, the reader may release the claim
        choice.finish_reason = reason
        request.ended = not request.open_choices

    def _forget_held(self, request: RequestState) -> None:
        del self._held[bisect_left(self._held, self._held_order[request], key=self._held_order.__getitem__)]
        del self._held_order[request]
        self._held_seqs -= len(request.choices)
