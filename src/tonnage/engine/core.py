"""The loop: schedule, run, commit. It deals in token ids, and is used from one thread at a time."""

import logging
import time
from typing import Literal

from tonnage.core.errors import DoesNotFitError, SpillError, TonnageError
from tonnage.core.jobs import EngineStats, Job, TierUse, TokenLogprobs, Update
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.spec import ModelSpec
from tonnage.planner.plan import Plan
from tonnage.runner.runner import Runner
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE, Page
from tonnage.scheduler.request import Request
from tonnage.scheduler.scheduler import Scheduler, Step, Work

logger = logging.getLogger("tonnage")

_TIER_NAMES: tuple[Literal["device", "host", "disk"], ...] = ("device", "host", "disk")


class EngineCore:
    def __init__(self, files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options) -> None:
        if plan.refusal:
            raise DoesNotFitError(plan.refusal)
        self._plan, stage = plan, plan.stages[0]
        self._runner = Runner(files, spec, stage, options)
        self._scheduler = Scheduler(
            Limits(
                windows=[group.window for group in plan.cache.groups],
                device_pages=plan.pool_pages,
                host_pages=stage.host_pages,
                disk_pages=stage.disk_pages,
                chunk_tokens=plan.step.rows,
                max_sequences=plan.step.sequences,
                prefix_caching=options.enable_prefix_caching,
                state_pages=plan.cache.state_pages,
                short_tokens=max(rope.short_tokens for rope in spec.ropes),
                speculation=options.speculation,
            )
        )
        self._requests: dict[Job, Request] = {}
        self._last_step_tokens = 0
        self._last_failure = ""

    def add(self, job: Job) -> None:
        if not job.prompt or len(job.prompt) + job.max_tokens > self._plan.max_model_len:
            raise ValueError(f"a job must have from 1 to {self._plan.max_model_len} tokens")
        self._requests[job] = self._scheduler.add(job)

    def abort(self, job: Job) -> None:
        if request := self._requests.pop(job, None):
            self._scheduler.finish(request)

    def has_work(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[Update]:
        started_ns = time.perf_counter_ns()
        step = self._scheduler.schedule()
        if lost := self._runner.move(step.moves):
            return self._fail(self._scheduler.abandon(step, lost), next(iter(lost.values())))
        try:
            results = self._runner.run(step) if step.work else []
        except TonnageError as error:
            return self._fail_step(step, error)
        outcomes = [_verify(work, result) for work, result in zip(step.work, results, strict=True)]
        self._scheduler.commit(step, time.perf_counter_ns() - started_ns)
        self._last_step_tokens = sum(work.rows for work in step.work)
        return [update for outcome in outcomes for update in self._updates(*outcome)]

    def stats(self) -> EngineStats:
        scheduler, cache, tiers, stream = self._scheduler, self._plan.cache, self._runner.tiers, self._runner.stream
        sizes = (cache.page_bytes, cache.spilled_page_bytes, cache.spilled_page_bytes)
        return EngineStats(
            running=len(scheduler.running) + len(scheduler.spilled),
            waiting=len(scheduler.waiting),
            spilled=len(scheduler.spilled),
            tiers=tuple(
                TierUse(name, tier.capacity * size, tier.held * size, len(tier.idle) * size)
                for name, tier, size in zip(_TIER_NAMES, scheduler.store.tiers, sizes, strict=True)
                if tier.capacity
            ),
            preemptions_total=scheduler.preemptions,
            prefix_queried_tokens_total=scheduler.queried_tokens,
            prefix_hit_tokens_total=scheduler.hit_tokens,
            spill_written_bytes_total=tiers.written_bytes if tiers else 0,
            spill_read_bytes_total=tiers.read_bytes if tiers else 0,
            weight_read_bytes_total=stream.read_bytes if stream else 0,
            last_step_tokens=self._last_step_tokens,
        )

    def close(self) -> None:
        self._runner.close()

    def _updates(self, request: Request, scored: list[TokenLogprobs], drawn: list[TokenLogprobs]) -> list[Update]:
        job, cached_tokens = request.job, request.cached_tokens or 0
        updates = []
        for result in drawn:
            logprobs = None if job.sampling.logprobs is None else result
            updates.append(Update(job, cached_tokens, token=result.token, logprobs=logprobs))
            if result.token in job.sampling.stop_token_ids:
                updates[-1].finish_reason = "stop"
                break
        if drawn:
            request.tokens.append(drawn[-1].token)  # the others were drafts, and are there already
        updates = updates or [Update(job, cached_tokens)]
        if scored:
            updates[0].prompt_logprobs = scored
            request.unscored = request.unscored[len(scored) :]
        if len(request.tokens) == request.max_length and (drawn or request.computed == request.max_length):
            updates[-1].finish_reason = updates[-1].finish_reason or "length"
        if updates[-1].finish_reason:
            self.abort(job)
        return updates

    def _fail_step(self, step: Step, error: TonnageError) -> list[Update]:
        """A read failed in the middle of the pass. What the step's requests had in the lower tiers is not trusted."""
        requests = [work.request for work in step.work]
        suspect: set[Page] = {page for request in requests for page in request.pages() if page.tier != DEVICE}
        harmed = self._scheduler.abandon(step, suspect)
        return self._fail(list(dict.fromkeys([*requests, *harmed])), SpillError(str(error)))

    def _fail(self, requests: list[Request], error: SpillError) -> list[Update]:
        if requests or str(error) != self._last_failure:  # a full disk loses a cached page in step after step
            logger.warning("%s (%d requests failed)", error, len(requests))
        self._last_failure = str(error)
        for request in requests:
            self.abort(request.job)
        return [Update(request.job, error=error) for request in requests]


def _verify(work: Work, results: list[TokenLogprobs]) -> tuple[Request, list[TokenLogprobs], list[TokenLogprobs]]:
    """Split the results into scored prompt tokens and new tokens, less those that were drawn after a wrong draft."""
    request = work.request
    if work.start + work.rows < len(request.tokens) or not request.job.max_tokens:
        return request, results, []
    scored, drawn = results[: -1 - request.drafts], results[-1 - request.drafts :]
    return request, scored, drawn[: 1 + request.accept([result.token for result in drawn])]
