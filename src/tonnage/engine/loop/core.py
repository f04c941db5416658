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
from tonnage.scheduler.sequence import Sequence
from tonnage.spec.image_tower import max_file_bytes
from tonnage.spec.model import ModelSpec

logger = logging.getLogger("tonnage")

_TIER_NAMES: tuple[Literal["device", "host", "disk"], ...] = ("device", "host", "disk")


class InflightStep(NamedTuple):
    """An open step."""

    step: Step
    result_slices: list[slice]  # of the results, for each piece of work
    wait: Callable[[], StepOutput]


class EngineCore:
    def __init__(self, files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options) -> None:
        if plan.refusal:
            raise DoesNotFitError(plan.refusal)
        self._plan, self._spec = plan, spec
        self._scheduler = Scheduler(_limits(spec, plan, options))
        self._ranks = start_ranks(files, spec, plan, options)
        self._seqs: dict[SequenceInput, Sequence] = {}
        self._pooled: dict[SequenceInput, PooledStates] = {}
        self._inflight: deque[InflightStep] = deque()
        self._page_sizes = _page_sizes(plan)
        self._last_step_tokens = 0
        self._drafted = DraftTotals()
        self._last_failure = ""

    def add(self, seq_input: SequenceInput) -> None:
        if not seq_input.prompt or len(seq_input.prompt) + seq_input.max_tokens > self._plan.max_model_len:
            raise ValueError(f"a sequence must have from 1 to {self._plan.max_model_len} tokens")
        if bool(seq_input.pooling) != bool(self._spec.pooler) or (seq_input.pooling and seq_input.max_tokens):
            raise ValueError(
                "a pooling model takes only pooling inputs, which sample no token, and no other model takes any"
            )
        if (seq_input.images and not self._spec.tower) or (seq_input.adapter and not self._spec.adapter_slots):
            raise ValueError("the plan has no room for the sequence's images or adapter")
        self._seqs[seq_input] = self._scheduler.add(seq_input)

    def abort(self, seq_input: SequenceInput, *, cache: bool = True) -> None:
        if seq := self._seqs.pop(seq_input, None):
            self._scheduler.finish(seq, cache=cache)
            self._pooled.pop(seq_input, None)

    def has_work(self) -> bool:
        """A rank's failure counts, so that the next step reports it."""
        return bool(self._seqs or self._inflight or self._ranks.failure)

    def step(self) -> list[SequenceOutput]:
        """Launch as many steps as may be open, and end the oldest."""
        if self._ranks.failure:
            raise EngineDeadError(self._ranks.failure)
        started_ns = time.perf_counter_ns()
        while step := self._scheduler.schedule():
            batch, result_slices = write_batch(step, self._last_sample_indices(), self._spec)
            self._inflight.append(InflightStep(step, result_slices, self._ranks.launch(batch)))
        if not self._inflight:
            return []
        step, result_slices, wait = self._inflight.popleft()
        step_output = wait()
        outputs = self._fail(step, step_output) if step_output.lost_moves or step_output.error else []
        for span, why in step_output.failed_spans:
            if (seq_input := step.seqs[span].seq.input) in self._seqs:
                self.abort(seq_input)
                outputs.append(SequenceOutput(seq_input, error=InputError(why)))
        for entry, result_slice in zip(step.seqs, result_slices, strict=True):
            if entry.seq not in step.dropped and _has_nan(step_output, result_slice):
                outputs.append(self._fail_on_nan(entry.seq.input))
        live = [
            (entry, result_slice)
            for entry, result_slice in zip(step.seqs, result_slices, strict=True)
            if entry.seq not in step.dropped
        ]
        verified = (
            []
            if self._spec.pooler
            else [self._verify(entry, step_output.results[result_slice]) for entry, result_slice in live]
        )
        self._scheduler.commit(time.perf_counter_ns() - started_ns)
        self._last_step_tokens = sum(entry.num_tokens for entry in step.seqs)
        if self._spec.pooler:
            return outputs + [self._pool(entry.seq, step_output, result_slice) for entry, result_slice in live]
        return outputs + [output for each in verified for output in self._outputs(*each)]

    def stats(self) -> EngineStats:
        scheduler, usage = self._scheduler, self._ranks.usage()
        return EngineStats(
            running=len(scheduler.running) + len(scheduler.spilled),
            waiting=len(scheduler.waiting),
            spilled=len(scheduler.spilled),
            tiers=tuple(
                TierUse(name, tier.capacity * size, tier.held * size, len(tier.evictable) * size)
                for name, tier, size in zip(_TIER_NAMES, scheduler.pool.tiers, self._page_sizes, strict=True)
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
        self._inflight.clear()
        self._ranks.close()

    def _last_sample_indices(self) -> dict[Sequence, int]:
        """Where each sequence's token will be, among the draws of the latest open step."""
        if not self._inflight:
            return {}
        step, result_slices, _ = self._inflight[-1]
        return {entry.seq: result_slice.stop - 1 for entry, result_slice in zip(step.seqs, result_slices, strict=True)}

    def _verify(
        self, entry: ScheduledSeq, results: list[TokenLogprobs]
    ) -> tuple[Sequence, list[TokenLogprobs], list[TokenLogprobs]]:
        """Split the results into scored prompt tokens and new tokens, less those drawn after a wrong draft."""
        seq = entry.seq
        if entry.start + entry.num_tokens < len(seq.tokens) or not seq.input.max_tokens:
            return seq, results, []
        num_drafts = seq.drafts
        scored, sampled = results[: -1 - num_drafts], results[-1 - num_drafts :]
        if not num_drafts:
            return seq, scored, sampled
        accepted, before = seq.accept([result.token for result in sampled]), self._drafted
        self._drafted = DraftTotals(before.drafts + 1, before.tokens + num_drafts, before.accepted_tokens + accepted)
        return seq, scored, sampled[: 1 + accepted]

    def _outputs(
        self, seq: Sequence, scored: list[TokenLogprobs], sampled: list[TokenLogprobs]
    ) -> list[SequenceOutput]:
        seq_input, cached_tokens = seq.input, seq.cached_tokens or 0
        outputs = []
        for result in sampled:
            logprobs = None if seq_input.sampling.logprobs is None else result
            outputs.append(SequenceOutput(seq_input, cached_tokens, token=result.token, logprobs=logprobs))
            if result.token in seq_input.sampling.stop_token_ids:
                outputs[-1].finish_reason = "stop"
                break
        if sampled:
            seq.tokens.append(sampled[-1].token)  # the others were drafts, and are there already
        outputs = outputs or [SequenceOutput(seq_input, cached_tokens)]
        if scored:
            outputs[0].prompt_logprobs = scored
            seq.unreported = seq.unreported[len(scored) :]
        if len(seq.tokens) == seq.max_length and (sampled or seq.computed == seq.max_length):
            outputs[-1].finish_reason = outputs[-1].finish_reason or "length"
        if outputs[-1].finish_reason:
            self.abort(seq_input)
        return outputs

    def _pool(self, seq: Sequence, step_output: StepOutput, result_slice: slice) -> SequenceOutput:
        seq_input = seq.input
        output = SequenceOutput(seq_input, seq.cached_tokens or 0)
        if step_output.states is not None and len(num_tokens := step_output.states[result_slice]):
            if seq_input not in self._pooled:
                self._pooled[seq_input] = PooledStates(seq_input, self._spec.hidden_size)
            self._pooled[seq_input].take(num_tokens)
            seq.unreported = seq.unreported[len(num_tokens) :]
        if not seq.unreported:
            output.states, output.finish_reason = self._pooled[seq_input].states, "stop"
            self.abort(seq_input)
        return output

    def _fail_on_nan(self, seq_input: SequenceInput) -> SequenceOutput:
        """Its pages are not cached: a NaN spreads to earlier tokens of its chunk, since masking multiplies by zero."""
        self.abort(seq_input, cache=False)
        causes = "its weights or an adapter's may be damaged"
        if self._spec.dtype == "fp16":
            causes = f"float16 may have overflowed, so try --dtype bfloat16 or float32; or {causes}"
        error = NumericalError(f"the model computed NaN or infinity for this request: {causes}")
        logger.warning("%s", error)
        return SequenceOutput(seq_input, error=error)

    def _fail(self, step: Step, step_output: StepOutput) -> list[SequenceOutput]:
        """After a failed pass, what its sequences had in the lower tiers is not trusted either."""
        seqs = [entry.seq for entry in step.live_seqs] if step_output.error else []
        lost = {step.moves[index].page for index, _ in step_output.lost_moves}
        lost |= {page for seq in seqs for page in seq.pages() if page.tier != DEVICE}
        seqs = list(dict.fromkeys([*seqs, *self._scheduler.lose_pages(lost)]))
        error = SpillError(step_output.lost_moves[0].why if step_output.lost_moves else step_output.error)
        if seqs or str(error) != self._last_failure:  # a full disk loses a cached page in step after step
            logger.warning("%s (%d requests failed)", error, len(seqs))
        self._last_failure = str(error)
        for seq in seqs:
            self.abort(seq.input)
        return [SequenceOutput(seq.input, error=error) for seq in seqs]


def _has_nan(step_output: StepOutput, result_slice: slice) -> bool:
    if step_output.states is not None:
        return not np.isfinite(step_output.states[result_slice]).all()
    return any(result.rank == BROKEN_RANK for result in step_output.results[result_slice])


def _limits(spec: ModelSpec, plan: Plan, options: Options) -> Limits:
    """The reference back end runs ahead as a GPU does, so that this can be tested without one."""
    stage = plan.stages[0]
    async_scheduling = len(plan.stages) == 1 and (plan.step.on_gpu or options.backend == "reference")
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
        image_bytes=max_file_bytes(spec.tower.max_pixels) if spec.tower else 0,
        speculation=options.speculation,
        stages=len(plan.stages),
        async_scheduling=async_scheduling,
        feeds_tokens=async_scheduling and stage.embedding_resident,
    )


def _page_sizes(plan: Plan) -> tuple[int, int, int]:
    """In each tier, over all ranks."""
    caches = [stage.cache for stage in plan.stages] * plan.parallel.tensor
    spilled = sum(cache.spilled_page_bytes for cache in caches)
    return sum(cache.page_bytes for cache in caches), spilled, spilled
