"""The engine core of a text model: propose, schedule, run and commit, one step at a time."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import DoesNotFitError, EngineDeadError, InputError, NumericalError, SpillError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options, Speculation
from tonnage.core.sequences import (
    BROKEN_RANK,
    EngineStats,
    SequenceInput,
    SequenceOutput,
    TierUse,
    TokenLogprobs,
)
from tonnage.engine.loop.draft_proposer import DraftModelProposer
from tonnage.engine.loop.proposers import NgramProposer, Proposer
from tonnage.kernels.interface import SampleRequest
from tonnage.parallel.start import start_ranks
from tonnage.planner.plan import Plan
from tonnage.runner.batch import StepOutput, write_batch
from tonnage.scheduler.draft_model import DraftScheduler
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.scheduler import Scheduler
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import Step
from tonnage.spec.image_tower import max_file_bytes
from tonnage.spec.model import ModelSpec
from tonnage.text.tokenizer.base import Tokenizer

logger = logging.getLogger("tonnage")

_TIER_NAMES: tuple[Literal["device", "host", "disk"], ...] = ("device", "host", "disk")


class InflightStep(NamedTuple):
    """A step that has been launched, and not yet committed."""

    step: Step
    result_slices: list[slice]  # for each of `step.seqs`
    wait: Callable[[], StepOutput]
    late_requests: Iterable[SampleRequest] | None  # for its sampling, which starts once the step before is committed
    launched_ns: int


class _PooledStates:
    """A pooling sequence's final hidden states, gathered as its chunks are computed."""

    def __init__(self, seq_input: SequenceInput, hidden_size: int) -> None:
        self._num_tokens = len(seq_input.prompt) - seq_input.pool_from
        self._averages = seq_input.pooling == "mean"
        self._num_added = 0
        self.states = np.zeros((self._num_tokens if seq_input.pooling == "all" else 1, hidden_size), np.float32)

    def add(self, states: NDArray[np.float32]) -> None:
        if self._averages:
            self.states += states.sum(axis=0) / self._num_tokens
        else:
            self.states[self._num_added : self._num_added + len(states)] = states
        self._num_added += len(states)


class EngineCore:
    """The scheduler and the model's ranks, joined. It deals in token ids, and is used from one thread at a time."""

    def __init__(
        self, files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options, tokenizer: Tokenizer | None = None
    ) -> None:
        """Only sequences with stop strings need the tokenizer."""
        if plan.refusal:
            raise DoesNotFitError(plan.refusal)
        self._plan, self._spec = plan, spec
        self._proposer = self._make_proposer(options)
        self._scheduler = Scheduler(_limits(spec, plan, options, self._proposer is not None), tokenizer)
        self._ranks = start_ranks(files, spec, plan, options)
        self._seqs: dict[int, Sequence] = {}
        self._pooled: dict[int, _PooledStates] = {}
        self._inflight: deque[InflightStep] = deque()
        self._page_sizes = _page_sizes(plan)
        self._last_step_tokens = 0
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
        self._seqs[seq_input.seq_id] = self._scheduler.add(seq_input)

    def abort(self, seq_id: int, *, cache: bool = True) -> None:
        if seq_id in self._seqs:
            self._scheduler.finish(self._seqs[seq_id], cache=cache)
            self._release(seq_id)

    def has_work(self) -> bool:
        """A rank's failure counts, so that the next step reports it."""
        return bool(self._seqs or self._inflight or self._ranks.failure)

    def step(self) -> list[SequenceOutput]:
        """Launch as many steps as may be open, and end the oldest."""
        if self._ranks.failure:
            raise EngineDeadError(self._ranks.failure)
        started_ns = time.perf_counter_ns()
        while step := self._schedule():
            batch, result_slices = write_batch(step, self._last_sample_indices(), self._spec)
            late_requests = batch.sample_requests if batch.samples_late else None
            launched_ns = time.perf_counter_ns()
            wait = self._ranks.launch(batch)
            self._inflight.append(InflightStep(step, result_slices, wait, late_requests, launched_ns))
        if not self._inflight:
            return []
        step, result_slices, wait, _, launched_ns = self._inflight.popleft()
        step_output = wait()
        if self._proposer:
            self._proposer.record_step(step, (time.perf_counter_ns() - launched_ns) / 1e9)
        failures = self._abort_failed(step, result_slices, step_output)
        if step_output.states is not None:
            self._gather_states(step, result_slices, step_output.states)
        results = [step_output.results[result_slice] for result_slice in result_slices]
        outputs = self._scheduler.commit(results, time.perf_counter_ns() - started_ns)
        for output in outputs:
            if output.finish_reason or output.error:
                if output.seq_id in self._pooled:
                    output.states = self._pooled[output.seq_id].states
                self._release(output.seq_id)
        if self._inflight and self._inflight[0].late_requests is not None:
            self._ranks.sample(self._inflight[0].late_requests)
        self._last_step_tokens = sum(entry.num_tokens for entry in step.seqs)
        return failures + outputs

    def stats(self) -> EngineStats:
        queues, usage = self._scheduler.queues, self._ranks.usage()
        return EngineStats(
            running=len(queues.running) + len(queues.spilled),
            waiting=len(queues.waiting),
            spilled=len(queues.spilled),
            tiers=tuple(
                TierUse(name, tier.capacity * size, tier.held * size, len(tier.evictable) * size)
                for name, tier, size in zip(_TIER_NAMES, queues.pool.tiers, self._page_sizes, strict=True)
                if tier.capacity
            ),
            preemptions_total=queues.preemptions,
            prefix_queried_tokens_total=queues.queried_tokens,
            prefix_hit_tokens_total=queues.hit_tokens,
            spill_written_bytes_total=usage.spill_written,
            spill_read_bytes_total=usage.spill_read,
            weight_read_bytes_total=usage.weight_read,
            expert_read_bytes_total=usage.expert_read,
            expert_lookups_total=usage.expert_lookups,
            expert_hits_total=usage.expert_hits,
            last_step_tokens=self._last_step_tokens,
            rank_host_bytes=usage.host,
            rank_peak_host_bytes=usage.peak_host,
            drafted=self._scheduler.drafted,
        )

    def close(self) -> None:
        self._inflight.clear()
        self._ranks.close()

    def _make_proposer(self, options: Options) -> Proposer | None:
        settings, draft, draft_plan = options.speculation, self._spec.draft, self._plan.draft
        if isinstance(settings, Speculation):
            return NgramProposer(settings)
        if not (settings and draft and draft_plan):
            return None
        limits, context = _limits(draft.spec, draft_plan, options, speculative=False), draft_plan.max_model_len
        scheduler = DraftScheduler(limits, context, draft.spec.vocab_size, settings.num_speculative_tokens)

        def run(step: Step) -> list[TokenLogprobs]:
            return self._ranks.run_draft(write_batch(step, {}, draft.spec)[0])

        return DraftModelProposer(scheduler, run, self._spec.vocab_size)

    def _last_sample_indices(self) -> dict[Sequence, int]:
        """Where each sequence's token will be, among the samples of the latest open step."""
        if not self._inflight:
            return {}
        step, result_slices, *_ = self._inflight[-1]
        return {entry.seq: result_slice.stop - 1 for entry, result_slice in zip(step.seqs, result_slices, strict=True)}

    def _schedule(self) -> Step | None:
        drafts = self._proposer.propose(self._scheduler.draft_candidates()) if self._proposer else {}
        return self._scheduler.schedule(drafts)

    def _gather_states(self, step: Step, result_slices: list[slice], states: NDArray[np.float32]) -> None:
        for (seq, _, _), result_slice in zip(step.seqs, result_slices, strict=True):
            if seq not in step.dropped and result_slice.stop > result_slice.start:
                if seq.input.seq_id not in self._pooled:
                    self._pooled[seq.input.seq_id] = _PooledStates(seq.input, self._spec.hidden_size)
                self._pooled[seq.input.seq_id].add(states[result_slice])

    def _release(self, seq_id: int) -> None:
        """Free what a sequence holds outside the scheduler. An open step may refer to it for a while yet."""
        seq = self._seqs.pop(seq_id)
        self._pooled.pop(seq_id, None)
        if self._proposer:
            self._proposer.release(seq)
        if seq.input.sampling.constraint:
            seq.input.sampling.constraint.close()

    def _abort_failed(self, step: Step, result_slices: list[slice], step_output: StepOutput) -> list[SequenceOutput]:
        """End the sequences that the step has failed: by a failed read, by a bad image or adapter, or by a NaN."""
        outputs = self._fail_on_io(step, step_output) if step_output.lost_moves or step_output.error else []
        for span, why, is_disk_fault in step_output.failed_spans:
            seq_id = step.seqs[span].seq.input.seq_id
            if seq_id in self._seqs:
                self.abort(seq_id, cache=not is_disk_fault)
                outputs.append(SequenceOutput(seq_id, error=SpillError(why) if is_disk_fault else InputError(why)))
                if is_disk_fault:
                    logger.warning("%s (a request failed)", why)
        for entry, result_slice in zip(step.seqs, result_slices, strict=True):
            if entry.seq not in step.dropped and _has_nan(step_output, result_slice):
                outputs.append(self._fail_on_nan(entry.seq.input.seq_id))
        return outputs

    def _fail_on_nan(self, seq_id: int) -> SequenceOutput:
        """Its pages are not cached: a NaN spreads to earlier tokens of its chunk, since masking multiplies by zero."""
        self.abort(seq_id, cache=False)
        causes = "its weights or an adapter's may be damaged"
        if self._spec.dtype == "fp16":
            causes = f"float16 may have overflowed, so try --dtype bfloat16 or float32; or {causes}"
        error = NumericalError(f"the model computed NaN or infinity for this request: {causes}")
        logger.warning("%s", error)
        return SequenceOutput(seq_id, error=error)

    def _fail_on_io(self, step: Step, step_output: StepOutput) -> list[SequenceOutput]:
        """After a failed pass, what its sequences had in the lower tiers is not trusted either."""
        seqs = [entry.seq for entry in step.live_seqs] if step_output.error else []
        lost = {step.moves[failure.number].page for failure in step_output.lost_moves}
        lost |= {page for seq in seqs for page in seq.pages() if page.tier != DEVICE}
        seqs = list(dict.fromkeys([*seqs, *self._scheduler.lose_pages(lost)]))
        error = SpillError(step_output.lost_moves[0].why if step_output.lost_moves else step_output.error)
        if seqs or str(error) != self._last_failure:  # a full disk loses a cached page in step after step
            logger.warning("%s (%d requests failed)", error, len(seqs))
        self._last_failure = str(error)
        for seq in seqs:
            self.abort(seq.input.seq_id)
        return [SequenceOutput(seq.input.seq_id, error=error) for seq in seqs]


def _has_nan(step_output: StepOutput, result_slice: slice) -> bool:
    if step_output.states is not None:
        return not np.isfinite(step_output.states[result_slice]).all()
    return any(result.rank == BROKEN_RANK for result in step_output.results[result_slice])


def _limits(spec: ModelSpec, plan: Plan, options: Options, speculative: bool) -> Limits:
    stage = plan.stages[0]
    wants_async = stage.device == "cuda" if options.async_scheduling is None else options.async_scheduling
    async_scheduling = wants_async and len(plan.stages) == 1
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
        bidirectional_tokens=plan.step.bidirectional_tokens,
        speculative=speculative,
        stages=len(plan.stages),
        async_scheduling=async_scheduling,
        feeds_tokens=async_scheduling,
    )


def _page_sizes(plan: Plan) -> tuple[int, int, int]:
    """The bytes of a page in each tier, over all ranks."""
    caches = [stage.cache for stage in plan.stages] * plan.parallel.tensor
    spilled = sum(cache.spilled.page_bytes for cache in caches)
    return sum(cache.page_bytes for cache in caches), spilled, spilled
