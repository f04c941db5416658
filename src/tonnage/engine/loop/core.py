"""The loop: schedule, launch, commit. It deals in token ids, and is used from one thread at a time."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from tonnage.core.errors import DoesNotFitError, EngineDeadError, InputError, NumericalError, SpillError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import (
    BROKEN_RANK,
    DraftTotals,
    EngineStats,
    SequenceInput,
    SequenceOutput,
    TierUse,
    TokenLogprobs,
)
from tonnage.engine.loop.pooled_states import PooledStates
from tonnage.parallel.start import start_ranks
from tonnage.planner.plan import Plan
from tonnage.runner.batch import StepOutput, write_batch
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.scheduler import ScheduledSeq, Scheduler, Step
from tonnage.scheduler.sequence import Request
from tonnage.spec.image_tower import most_file_bytes
from tonnage.spec.model import ModelSpec

logger = logging.getLogger("tonnage")

_TIER_NAMES: tuple[Literal["device", "host", "disk"], ...] = ("device", "host", "disk")


class InflightStep(NamedTuple):
    """An open step."""

    step: Step
    shares: list[slice]  # of the results, for each piece of work
    wait: Callable[[], StepOutput]


class EngineCore:
    def __init__(self, files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options) -> None:
        if plan.refusal:
            raise DoesNotFitError(plan.refusal)
        self._plan, self._spec = plan, spec
        self._scheduler = Scheduler(_limits(spec, plan, options))
        self._ranks = start_ranks(files, spec, plan, options)
        self._requests: dict[SequenceInput, Request] = {}
        self._pooled: dict[SequenceInput, PooledStates] = {}
        self._flights: deque[InflightStep] = deque()
        self._page_sizes = _page_sizes(plan)
        self._last_step_tokens = 0
        self._drafted = DraftTotals()
        self._last_failure = ""

    def add(self, job: SequenceInput) -> None:
        if not job.prompt or len(job.prompt) + job.max_tokens > self._plan.max_model_len:
            raise ValueError(f"a job must have from 1 to {self._plan.max_model_len} tokens")
        if bool(job.pooling) != bool(self._spec.pooler) or (job.pooling and job.max_tokens):
            raise ValueError(
                "a pooling model takes only pooling jobs, which draw no token, and no other model takes any"
            )
        if (job.images and not self._spec.tower) or (job.adapter and not self._spec.adapter_slots):
            raise ValueError("the plan has no room for the job's images or adapter")
        self._requests[job] = self._scheduler.add(job)

    def abort(self, job: SequenceInput, *, cache: bool = True) -> None:
        if request := self._requests.pop(job, None):
            self._scheduler.finish(request, cache=cache)
            self._pooled.pop(job, None)

    def has_work(self) -> bool:
        """A rank's failure counts, so that the next step reports it."""
        return bool(self._requests or self._flights or self._ranks.failure)

    def step(self) -> list[SequenceOutput]:
        """Launch as many steps as may be open, and end the oldest."""
        if self._ranks.failure:
            raise EngineDeadError(self._ranks.failure)
        started_ns = time.perf_counter_ns()
        while step := self._scheduler.schedule():
            batch, shares = write_batch(step, self._last_draws(), self._spec)
            self._flights.append(InflightStep(step, shares, self._ranks.launch(batch)))
        if not self._flights:
            return []
        step, shares, wait = self._flights.popleft()
        outcome = wait()
        updates = self._fail(step, outcome) if outcome.lost_moves or outcome.error else []
        for span, why in outcome.failed_spans:
            if (job := step.work[span].request.job) in self._requests:
                self.abort(job)
                updates.append(SequenceOutput(job, error=InputError(why)))
        for work, share in zip(step.work, shares, strict=True):
            if work.request not in step.dropped and _has_nan(outcome, share):
                updates.append(self._fail_on_nan(work.request.job))
        live = [
            (work, share) for work, share in zip(step.work, shares, strict=True) if work.request not in step.dropped
        ]
        verified = [] if self._spec.pooler else [self._verify(work, outcome.results[share]) for work, share in live]
        self._scheduler.commit(time.perf_counter_ns() - started_ns)
        self._last_step_tokens = sum(work.rows for work in step.work)
        if self._spec.pooler:
            return updates + [self._pool(work.request, outcome, share) for work, share in live]
        return updates + [update for each in verified for update in self._updates(*each)]

    def stats(self) -> EngineStats:
        scheduler, usage = self._scheduler, self._ranks.usage()
        return EngineStats(
            running=len(scheduler.running) + len(scheduler.spilled),
            waiting=len(scheduler.waiting),
            spilled=len(scheduler.spilled),
            tiers=tuple(
                TierUse(name, tier.capacity * size, tier.held * size, len(tier.idle) * size)
                for name, tier, size in zip(_TIER_NAMES, scheduler.store.tiers, self._page_sizes, strict=True)
                if tier.capacity
            ),
            preemptions_total=scheduler.preemptions,
            prefix_queried_tokens_total=scheduler.queried_tokens,
            prefix_hit_tokens_total=scheduler.hit_tokens,
            spill_written_bytes_total=usage.spill_written,
            spill_read_bytes_total=usage.spill_read,
            weight_read_bytes_total=usage.weight_read,
            last_step_tokens=self._last_step_tokens,
            rank_host_bytes=usage.host,
            rank_peak_host_bytes=usage.peak_host,
            drafted=self._drafted,
        )

    def close(self) -> None:
        self._flights.clear()
        self._ranks.close()

    def _last_draws(self) -> dict[Request, int]:
        """Where each request's token will be, among the draws of the latest open step."""
        if not self._flights:
            return {}
        step, shares, _ = self._flights[-1]
        return {work.request: share.stop - 1 for work, share in zip(step.work, shares, strict=True)}

    def _verify(
        self, work: ScheduledSeq, results: list[TokenLogprobs]
    ) -> tuple[Request, list[TokenLogprobs], list[TokenLogprobs]]:
        """Split the results into scored prompt tokens and new tokens, less those drawn after a wrong draft."""
        request = work.request
        if work.start + work.rows < len(request.tokens) or not request.job.max_tokens:
            return request, results, []
        guesses = request.drafts
        scored, drawn = results[: -1 - guesses], results[-1 - guesses :]
        if not guesses:
            return request, scored, drawn
        accepted, before = request.accept([result.token for result in drawn]), self._drafted
        self._drafted = DraftTotals(before.drafts + 1, before.tokens + guesses, before.accepted_tokens + accepted)
        return request, scored, drawn[: 1 + accepted]

    def _updates(
        self, request: Request, scored: list[TokenLogprobs], drawn: list[TokenLogprobs]
    ) -> list[SequenceOutput]:
        job, cached_tokens = request.job, request.cached_tokens or 0
        updates = []
        for result in drawn:
            logprobs = None if job.sampling.logprobs is None else result
            updates.append(SequenceOutput(job, cached_tokens, token=result.token, logprobs=logprobs))
            if result.token in job.sampling.stop_token_ids:
                updates[-1].finish_reason = "stop"
                break
        if drawn:
            request.tokens.append(drawn[-1].token)  # the others were drafts, and are there already
        updates = updates or [SequenceOutput(job, cached_tokens)]
        if scored:
            updates[0].prompt_logprobs = scored
            request.unreported = request.unreported[len(scored) :]
        if len(request.tokens) == request.max_length and (drawn or request.computed == request.max_length):
            updates[-1].finish_reason = updates[-1].finish_reason or "length"
        if updates[-1].finish_reason:
            self.abort(job)
        return updates

    def _pool(self, request: Request, outcome: StepOutput, share: slice) -> SequenceOutput:
        job = request.job
        update = SequenceOutput(job, request.cached_tokens or 0)
        if outcome.states is not None and len(rows := outcome.states[share]):
            if job not in self._pooled:
                self._pooled[job] = PooledStates(job, self._spec.hidden_size)
            self._pooled[job].take(rows)
            request.unreported = request.unreported[len(rows) :]
        if not request.unreported:
            update.states, update.finish_reason = self._pooled[job].states, "stop"
            self.abort(job)
        return update

    def _fail_on_nan(self, job: SequenceInput) -> SequenceOutput:
        """Its pages are not cached: a NaN spreads to earlier tokens of its chunk, since masking multiplies by zero."""
        self.abort(job, cache=False)
        causes = "its weights or an adapter's may be damaged"
        if self._spec.dtype == "fp16":
            causes = f"float16 may have overflowed, so try --dtype bfloat16 or float32; or {causes}"
        error = NumericalError(f"the model computed NaN or infinity for this request: {causes}")
        logger.warning("%s", error)
        return SequenceOutput(job, error=error)

    def _fail(self, step: Step, outcome: StepOutput) -> list[SequenceOutput]:
        """After a failed pass, what its requests had in the lower tiers is not trusted either."""
        requests = [work.request for work in step.live_work] if outcome.error else []
        lost = {step.moves[index].page for index, _ in outcome.lost_moves}
        lost |= {page for request in requests for page in request.pages() if page.tier != DEVICE}
        requests = list(dict.fromkeys([*requests, *self._scheduler.lose(lost)]))
        error = SpillError(outcome.lost_moves[0].why if outcome.lost_moves else outcome.error)
        if requests or str(error) != self._last_failure:  # a full disk loses a cached page in step after step
            logger.warning("%s (%d requests failed)", error, len(requests))
        self._last_failure = str(error)
        for request in requests:
            self.abort(request.job)
        return [SequenceOutput(request.job, error=error) for request in requests]


def _has_nan(outcome: StepOutput, share: slice) -> bool:
    if outcome.states is not None:
        return not np.isfinite(outcome.states[share]).all()
    return any(result.rank == BROKEN_RANK for result in outcome.results[share])


def _limits(spec: ModelSpec, plan: Plan, options: Options) -> Limits:
    """The reference back end runs ahead as a GPU does, so that this can be tested without one."""
    stage = plan.stages[0]
    overlaps = len(plan.stages) == 1 and (plan.step.on_gpu or options.backend == "reference")
    return Limits(
        windows=[group.window for group in plan.cache.groups],
        device_pages=plan.pool_pages,
        host_pages=stage.host_pages,
        disk_pages=stage.disk_pages,
        chunk_tokens=plan.step.rows,
        max_sequences=plan.step.sequences,
        long_prefill_tokens=options.long_prefill_token_threshold,
        prefix_caching=options.enable_prefix_caching and spec.causal,
        state_pages=plan.cache.state_pages,
        short_tokens=max((rope.short_tokens for rope in spec.ropes), default=0),
        whole_prompts=not spec.causal,
        adapter_slots=plan.step.adapter_slots,
        image_bytes=most_file_bytes(spec.tower.max_pixels) if spec.tower else 0,
        speculation=options.speculation,
        stages=len(plan.stages),
        overlaps=overlaps,
        feeds=overlaps and stage.embedding_resident,
    )


def _page_sizes(plan: Plan) -> tuple[int, int, int]:
    """In each tier, over all ranks."""
    caches = [stage.cache for stage in plan.stages] * plan.parallel.tensor
    spilled = sum(cache.spilled_page_bytes for cache in caches)
    return sum(cache.page_bytes for cache in caches), spilled, spilled
