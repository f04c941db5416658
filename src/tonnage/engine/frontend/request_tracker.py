"""The front end's record of open requests. It turns them into commands for the loop, and records the loop's outputs."""

import dataclasses
import itertools
import time
from bisect import bisect_left, insort
from collections.abc import Iterable

from tonnage.core.errors import EngineDeadError, TonnageError
from tonnage.core.sequences import EngineStats, SequenceInput, SequenceOutput
from tonnage.engine.frontend.request_state import Choice, RequestState
from tonnage.engine.loop.grammars import Grammar
from tonnage.engine.loop.messages import Abort, Add, AddWithGrammar, Command, GrowLease, LoopOutputs


class RequestTracker:
    """The open requests, each of which is one or more sequences in the loop. One thread uses it at a time.

    It does no I/O: its owner passes on `take_commands()`, calls `receive`, and tells the readers of `take_news()`.
    A request ends, and gives up its leases, only when the loop has answered for all of its sequences.
    """

    def __init__(self, stats: EngineStats) -> None:
        self._open: dict[str, list[RequestState]] = {}  # by id, which a caller may use more than once
        self._owners: dict[int, tuple[RequestState, Choice]] = {}  # of the sequences in the loop
        self._held: list[RequestState] = []  # those that wait for room for their output, in order
        self._held_order: dict[RequestState, tuple[int, int]] = {}  # their priorities and arrivals
        self._arrivals = itertools.count()
        self._commands: list[Command] = []
        self._news: list[RequestState] = []
        self._loop_stats = stats
        self._num_held_seqs = self._num_sent_seqs = self._num_added_seqs = 0

    def add(self, request: RequestState) -> None:
        self._open.setdefault(request.request_id, []).append(request)
        self._held_order[request] = (request.priority, next(self._arrivals))
        insort(self._held, request, key=self._held_order.__getitem__)
        self._num_held_seqs += len(request.choices)

    def abort(self, request: RequestState, error: Exception | None = None) -> None:
        """End a request early. Its reader gets `error`, or else a last output whose finish reason is "abort"."""
        if request.ended or request.is_aborted:
            return
        request.error, request.is_aborted = error, True
        if request in self._held_order:
            self._take_held(request)
        for choice in request.choices:
            if choice.seq_id in self._owners:
                self._commands.append(Abort(choice.seq_id))
            elif choice.finish_reason is None:
                self._finish(request, choice, "abort")

    def abort_ids(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            for request in tuple(self._open.get(request_id, ())):
                self.abort(request)

    def close(self, request: RequestState) -> None:
        """Abort a request that nobody will read. Its leases are returned when it has ended."""
        request.is_closed = True
        if request.ended:
            request.claim.release()
        else:
            self.abort(request)

    def start_held(self) -> None:
        """Start the held requests that there is now room for, in order, so that a large one is not starved."""
        while self._held and self._held[0].claim.try_start():
            request = self._held[0]
            seq_inputs, grammar = self._take_held(request)
            for choice, seq_input in zip(request.choices, seq_inputs, strict=True):
                self._track(request, choice, seq_input)
            if grammar is None:
                self._commands += map(Add, seq_inputs)
            else:
                self._commands.append(AddWithGrammar(seq_inputs, grammar))

    def grow_lease(self, message: GrowLease) -> bool:
        owner = self._owners.get(message.seq_id)
        return owner is not None and owner[0].claim.grow_grammar(message.size_bytes)

    def receive(self, message: LoopOutputs) -> None:
        self._loop_stats, self._num_added_seqs = message.stats, message.num_added
        started, now = message.step_times or (None, None)
        for output in message.outputs:
            owner = self._owners.get(output.seq_id)
            if owner is None:  # the answer to an abort that came too late
                continue
            request, choice = owner
            if request.metrics.first_scheduled_time is None:
                request.metrics.first_scheduled_time = started
            if output.error is not None:
                self._fail(request, choice, output.error)
            elif output.states is not None:
                self._record_pooled(request, choice, output)
            else:
                self._record(request, choice, output, now)

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def take_news(self) -> list[RequestState]:
        """The requests that have news, once for each token or finish."""
        news, self._news = self._news, []
        return news

    def stats(self) -> EngineStats:
        """The loop's latest, in which the sequences that it does not have yet count as waiting."""
        stats, outside = self._loop_stats, self._num_held_seqs + self._num_sent_seqs - self._num_added_seqs
        return dataclasses.replace(stats, waiting=stats.waiting + outside) if outside else stats

    def fail_all(self, reason: str) -> None:
        """The loop has stopped, and will answer for nothing: fail every open request, and return its leases."""
        self._owners.clear()
        self._commands.clear()
        for request in [request for same_id in self._open.values() for request in same_id]:
            request.is_closed, request.is_aborted = True, False
            self.abort(request, EngineDeadError(reason))

    def _track(self, request: RequestState, choice: Choice, seq_input: SequenceInput) -> None:
        choice.seq_id = seq_input.seq_id
        self._owners[seq_input.seq_id] = (request, choice)
        self._num_sent_seqs += 1

    def _record(self, request: RequestState, choice: Choice, output: SequenceOutput, now: float | None) -> None:
        if request.clip is not None:
            request.clip.record(output)
        if not choice.tokens and choice is request.choices[0]:
            request.cached_tokens = max(request.cached_tokens, output.cached_tokens)
            if request.prompt_logprobs is not None:
                for row in output.prompt_logprobs:
                    request.prompt_logprobs.append(row)
        if output.token is not None:
            request.metrics.last_token_time = now
            if request.metrics.first_token_time is None:
                request.metrics.first_token_time = now
                request.claim.prefilled()
            choice.append(output.token, output, request.params)
        if output.finish_reason is not None:
            self._finish(request, choice, output.finish_reason)
        elif output.token is not None:
            self._news.append(request)

    def _record_pooled(self, request: RequestState, choice: Choice, output: SequenceOutput) -> None:
        """One input of a pooling request is done, and its choice goes on to the next."""
        assert request.batch is not None
        if request.is_aborted:
            self._finish(request, choice, "abort")
            return
        try:
            request.batch.record(output)
        except TonnageError as error:
            self._fail(request, choice, error.with_traceback(None))
            return
        if seq_input := request.batch.next_input(request.priority):
            del self._owners[output.seq_id]
            self._track(request, choice, seq_input)
            self._commands.append(Add(seq_input))
        else:
            self._record(request, choice, output, None)

    def _fail(self, request: RequestState, choice: Choice, error: Exception) -> None:
        """A sequence has ended with an error, which takes the rest of its request with it."""
        del self._owners[choice.seq_id]
        if request.is_aborted:
            self._finish(request, choice, "abort")
        else:
            self.abort(request, error)

    def _finish(self, request: RequestState, choice: Choice, reason: str) -> None:
        """The last finish reason is published after the times and leases are settled, since a reader may act on it."""
        self._owners.pop(choice.seq_id, None)
        request.open_choices -= 1
        if not request.open_choices:
            same_id = self._open[request.request_id]
            same_id.remove(request)
            if not same_id:
                del self._open[request.request_id]
            request.claim.finished(sum(len(each.tokens) for each in request.choices))
            if request.is_closed:
                request.claim.release()
            request.metrics.finished_time = time.time()  # from here on, the reader may release the claim
        choice.finish_reason = reason
        request.ended = not request.open_choices
        self._news.append(request)

    def _take_held(self, request: RequestState) -> tuple[list[SequenceInput], Grammar | None]:
        """Take it out of the queue. It gives up its inputs, so that their images and grammars end with them."""
        del self._held[bisect_left(self._held, self._held_order[request], key=self._held_order.__getitem__)]
        del self._held_order[request]
        self._num_held_seqs -= len(request.choices)
        taken = request.seq_inputs, request.grammar
        request.seq_inputs, request.grammar = [], None
        return taken
