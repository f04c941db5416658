"""The fit ladder: lossless rungs, cheapest first, each taken only as far as needed."""

import functools
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.options import DraftModel, FloatType, KvType, Options
from tonnage.models.quantization.apply import quantized_while_loading
from tonnage.planner.build import summarize, write_plan
from tonnage.planner.candidate import MIN_POOL_TOKENS, Candidate
from tonnage.planner.draft import plan_draft
from tonnage.planner.estimates import concurrency, decode_speeds, rates_of
from tonnage.planner.hardware.detect import Hardware
from tonnage.planner.plan import ModelSummary, Parallel, Plan
from tonnage.planner.precision import as_run_on
from tonnage.planner.problem import Problem, ShardSizes
from tonnage.planner.remedies import RemedyFinder
from tonnage.spec.model import ModelSpec
from tonnage.spec.sharding import CannotShardError
from tonnage.spec.weights.tensors import Matrix


class _Size(NamedTuple):
    first_try: int
    floor: int


# Prefill is no faster with longer chunks, and running requests wait for a whole chunk. Below the floor, a chunk no
# longer hides the reading of weights and spilled pages.
_CHUNK_TOKENS = {"cpu": _Size(512, 256), "cuda": _Size(2048, 512)}
# Larger decode steps are long enough to hide the launching of their kernels.
_GRAPH_ROWS = _Size(256, 32)
# The pool for which weights leave the device. Experts cost a step little, so they make room for long conversations;
# streamed layers only for enough that ordinary requests share their steps.
_POOL_TOKENS_BESIDE_EXPERTS, _POOL_TOKENS_WHILE_STREAMING = 32768, 4096
# A chunk of any length reads nearly all experts. So where they are off the device it is long, even on a CPU, and may
# take this part of their room.
_CHUNK_TOKENS_BESIDE_EXPERTS, _MAX_CHUNK_SHARE_OF_EXPERTS = 2048, 1 / 8


def make_plan(spec: ModelSpec, hardware: Hardware, options: Options) -> Plan:
    """A pure function. A plan that does not fit is returned too, with the reason and the flags that would work."""
    used = without_unneeded_old_gpus(spec, hardware, options)
    plan = Planner(as_run_on(spec, used.gpus, options), options).plan_with_options(used)
    return replace(plan, idle_gpus=plan.idle_gpus + len(hardware.gpus) - len(used.gpus))


def without_unneeded_old_gpus(spec: ModelSpec, hardware: Hardware, options: Options) -> Hardware:
    """A GPU without bf16 changes the model's type on all of them, so it is left out unless the plan needs it.

    Ranks take GPUs in order, so those after it are left out too.
    """
    newer = replace(hardware, gpus=tuple(takewhile(lambda gpu: gpu.has_bf16, hardware.gpus)))
    asked_ranks = (options.tensor_parallel_size or 1) * (options.pipeline_parallel_size or 1)
    if not asked_ranks <= len(newer.gpus) < len(hardware.gpus):
        return hardware
    if options.tensor_parallel_size or options.pipeline_parallel_size:
        return newer
    try:
        on_newer, on_all = (as_run_on(spec, each.gpus, options) for each in (newer, hardware))
    except InputError:  # a flag asks for a type that some lack
        return newer
    if on_newer.dtype == on_all.dtype:
        return hardware
    if Planner(on_newer, options).resident_plan(newer, options):
        return newer
    return hardware if Planner(on_all, options).plan(hardware, options).parallel.ranks > len(newer.gpus) else newer


class _Model:
    """A spec and its sizes, each worked out once."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.shard_sizes = functools.cache(self._shard_sizes)
        self.draft = _Model(spec.draft.spec) if spec.draft else None

    def _shard_sizes(self, tensor: int, kv_dtype: KvType | None) -> ShardSizes:
        return ShardSizes(self.spec, tensor, kv_dtype or self.spec.dtype)

    @functools.cached_property
    def summary(self) -> ModelSummary:
        return summarize(self.shard_sizes(1, None))


class Planner:
    """Plans one model many times over. `options` are those that the spec was read with."""

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        self._spec, self._options = spec, options
        self._models: dict[tuple[FloatType | None, str | None, bool, int, int, str], _Model] = {}

    def plan(self, hardware: Hardware, options: Options) -> Plan:
        ladder = _Ladder(self._model(options), hardware, options)
        return ladder.write(ladder.climb(ladder.context()))

    def plan_with_estimates(self, hardware: Hardware, options: Options) -> Plan:
        ladder = _Ladder(self._model(options), hardware, options)
        candidate = ladder.climb(ladder.context())
        return _with_estimates(ladder.write(candidate), candidate)

    def plan_with_options(self, hardware: Hardware) -> Plan:
        plan_with = functools.partial(self.plan_with_estimates, hardware)
        plan = self.plan_with_estimates(hardware, self._options)
        formats = (weight.quantized for weight in self._spec.weights if isinstance(weight, Matrix))
        quantizable = not any(each and each.packing for each in formats)
        finder = RemedyFinder(plan, self._options, hardware, plan_with, quantizable, self._spec.tower)
        return replace(plan, options=finder.find())

    def resident_plan(self, hardware: Hardware, options: Options) -> Plan | None:
        """Quick to say no."""
        ladder = _Ladder(self._model(options), hardware, options)
        candidate = ladder.holding(ladder.context())
        if candidate is None:
            return None
        plan = ladder.write(candidate)
        return _with_estimates(plan, candidate) if plan.is_resident else None

    def min_bytes(self, options: Options) -> int:
        """The devices of a resident plan hold at least this much between them."""
        whole = self._model(options).shard_sizes(1, options.kv_cache_dtype)
        context = options.max_model_len if isinstance(options.max_model_len, int) else self._spec.max_context
        return sum(whole.layer_bytes) + sum(whole.cache.bytes_by_layer(whole.spec, context, 1))

    def _model(self, options: Options) -> _Model:
        """As it would be read with these options."""
        key = (
            options.dtype,
            options.quantization,
            options.language_model_only,
            options.max_image_pixels,
            options.max_loras,
            repr(options.mm_processor_kwargs),
        )
        if key not in self._models:
            spec = replace(self._spec, tower=None) if options.language_model_only and self._spec.tower else self._spec
            if spec.tower and options.max_image_pixels != self._options.max_image_pixels:
                spec = replace(spec, tower=replace(spec.tower, max_pixels=options.max_image_pixels))
            if spec.tower and options.mm_processor_kwargs != self._options.mm_processor_kwargs:
                scaled_pixels = options.mm_processor_kwargs["max_pixels"]  # the one that a remedy changes
                spec = replace(spec, tower=replace(spec.tower, max_scaled_pixels=scaled_pixels))
            if spec.adapter_slots and options.max_loras != self._options.max_loras:
                spec = replace(spec, adapter_slots=replace(spec.adapter_slots, count=options.max_loras))
            if options.dtype and options.dtype != self._options.dtype:
                spec = replace(spec, dtype=options.dtype)
            if options.quantization and options.quantization != self._options.quantization:
                spec = quantized_while_loading(spec, options.quantization)
            self._models[key] = _Model(spec)
        return self._models[key]


def _with_estimates(plan: Plan, candidate: Candidate) -> Plan:
    if not plan.fits:
        return plan
    decode = decode_speeds(candidate)
    rates = rates_of(candidate.problem) if decode else None
    return replace(plan, concurrency=concurrency(candidate), decode=decode, rates=rates)


class _Ladder:
    """The search over candidates for one model, one set of options and one machine."""

    def __init__(self, model: _Model, hardware: Hardware, options: Options) -> None:
        self._model, self._spec, self._hardware, self._options = model, model.spec, hardware, options

    def write(self, candidate: Candidate) -> Plan:
        return write_plan(candidate, _first_try(candidate.problem, candidate.context), self._model.summary)

    def context(self) -> int:
        asked, most = self._options.max_model_len, self._spec.max_context
        if asked is None:
            return most
        if asked == "auto":
            too_long = bisect_left(range(1, most + 1), True, key=lambda tokens: not self.holding(tokens))
            least = min(most, MIN_POOL_TOKENS)  # the smallest pool holds that many, unless its size is fixed
            if too_long >= least or (too_long and self._options.kv_cache_memory_bytes):
                return too_long
            return max(least, self.climb(most).resident_tokens)  # weights leave the device, for the pool's floor
        if asked > most and self._spec.position_embedding:
            raise InputError(
                f"--max-model-len {asked} is more than the model's {most} positions; lower it", "max_model_len"
            )
        if asked > most and not self._options.allow_long_max_model_len:
            raise InputError(
                f"--max-model-len {asked} is more than the {most} tokens that the model's config allows; lower it, add "
                "RoPE scaling with --hf-overrides, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect worse output",
                "max_model_len",
            )
        return asked

    def holding(self, context: int) -> Candidate | None:
        """The first layout whose devices hold the context by themselves."""
        return next((candidate for candidate in self._layouts(context) if candidate.holds_context), None)

    def climb(self, context: int) -> Candidate:
        tried = []
        for candidate in self._layouts(context):
            if candidate.holds_context:
                return candidate
            tried.append(_use_lower_tiers(candidate))
        # A small card among the others can make all the GPUs worse than the first alone.
        return max(reversed(tried), key=lambda candidate: self.write(candidate).merit) if len(tried) > 1 else tried[0]

    def _layouts(self, context: int) -> Iterator[Candidate]:
        options, gpus = self._options, len(self._hardware.gpus)
        yield _free_device_memory(_first_try(self._problem(self._asked_layout()), context))
        if gpus > 1 and not (options.tensor_parallel_size or options.pipeline_parallel_size):
            yield _free_device_memory(_first_try(self._problem(self._layout_over(gpus)), context))

    def _problem(self, parallel: Parallel) -> Problem:
        shard = self._model.shard_sizes(parallel.tensor, self._options.kv_cache_dtype)
        problem = Problem(shard, self._hardware, self._options, parallel)
        draft, settings = self._model.draft, self._options.speculation
        if not (draft and isinstance(settings, DraftModel)):
            return problem
        draft_plan = plan_draft(problem, settings, draft.shard_sizes(1, self._options.kv_cache_dtype), draft.summary)
        return Problem(shard, self._hardware, self._options, parallel, draft_plan)

    def _asked_layout(self) -> Parallel:
        asked = Parallel(self._options.tensor_parallel_size or 1, self._options.pipeline_parallel_size or 1)
        gpus, layers, stages = len(self._hardware.gpus), len(self._spec.layers), len(self._spec.stage_bounds) - 1
        if gpus and asked.ranks > gpus:
            problem, ranks = f"that takes {asked.ranks} GPUs, and there {'is 1' if gpus == 1 else f'are {gpus}'}", gpus
        elif asked.pipeline > layers:
            problem, ranks = f"the model has only {layers} layers", asked.ranks
        elif asked.pipeline > stages:
            problem = f"layers that share a KV cache must share a stage, which leaves at most {stages} stages"
            ranks = asked.ranks
        elif reason := self._cannot_shard(asked.tensor):
            problem, ranks = reason, asked.ranks
        else:
            return asked
        raise InputError(
            f"the model cannot run with {' '.join(asked.flags)}, as {problem}; "
            f"use {' '.join(self._layout_over(ranks).flags)}",
            "tensor_parallel_size" if asked.tensor > 1 else "pipeline_parallel_size",
        )

    def _layout_over(self, ranks: int) -> Parallel:
        """The largest valid tensor size that divides their count and stays within a machine; stages for the rest."""
        most = min(ranks, self._hardware.max_ranks_per_node or ranks)
        tensor = next(size for size in range(most, 0, -1) if ranks % size == 0 and not self._cannot_shard(size))
        return Parallel(tensor, min(ranks // tensor, len(self._spec.stage_bounds) - 1))

    def _cannot_shard(self, tensor: int) -> str | None:
        try:
            self._model.shard_sizes(tensor, self._options.kv_cache_dtype)
        except CannotShardError as error:
            return str(error)
        return None


def _uncut_tokens(problem: Problem, context: int) -> int:
    """What one step must hold: an encoder's prompt, or a bidirectional range beside every other sequence's decode."""
    spec = problem.shard.spec
    if not spec.causal:
        return context
    return spec.bidirectional_tokens + problem.options.max_num_seqs - 1 if spec.bidirectional_tokens else 0


def _first_try(problem: Problem, context: int) -> Candidate:
    """The layout that the user asked for, before any rung."""
    options, spec = problem.options, problem.shard.spec
    usual_tokens = (
        _CHUNK_TOKENS_BESIDE_EXPERTS if problem.asked_expert_bytes else _CHUNK_TOKENS[problem.device].first_try
    )
    chunk_tokens = options.max_num_batched_tokens or usual_tokens
    # Tiers that the user sized are there even if the context fits, to hold the prefix cache.
    tiers = options.kv_disk_bytes or (
        options.kv_host_bytes and (problem.ram_is_a_tier or options.kv_cache_memory_bytes)
    )
    captures = problem.device == "cuda" and not (options.enforce_eager or spec.pooler)
    return Candidate(
        problem,
        context,
        chunk_tokens=min(max(chunk_tokens, _uncut_tokens(problem, context)), context * options.max_num_seqs),
        graph_rows=_GRAPH_ROWS.first_try if captures else 0,
        spills=bool(tiers) and spec.causal,
    )


def _free_device_memory(candidate: Candidate) -> Candidate:
    """The rungs that free memory on the devices at hand."""
    problem = candidate.problem
    min_chunk = max(_CHUNK_TOKENS[problem.device].floor, _uncut_tokens(problem, candidate.context))

    def is_enough(candidate: Candidate) -> bool:
        """With a pool of fixed size, freeing memory helps only while the whole is over the budget."""
        fixed = problem.options.kv_cache_memory_bytes is not None
        return candidate.shortfall_bytes == 0 if fixed else candidate.holds_context

    rungs = [candidate]
    if problem.device == "cuda":
        rungs.append(replace(rungs[-1], raised=True))
    if problem.shard.spec.offloadable_tables:
        rungs.append(replace(rungs[-1], embedding_resident=False))
    while rungs[-1].chunk_tokens > min_chunk:
        rungs.append(replace(rungs[-1], chunk_tokens=max(min_chunk, rungs[-1].chunk_tokens // 2)))
    if candidate.graph_rows > _GRAPH_ROWS.floor:
        rungs.append(replace(rungs[-1], graph_rows=_GRAPH_ROWS.floor))
    return next(filter(is_enough, rungs)) if is_enough(rungs[-1]) else rungs[-1]


def _use_lower_tiers(candidate: Candidate) -> Candidate:
    """The last rungs: spill KV, take experts off the device, and stream weights."""
    spilling = _spilling(candidate)
    if not spilling.shortfall_bytes:
        return spilling
    has_experts = bool(candidate.problem.shard.experts.moes)
    if has_experts and not (offloading := _offloading_experts(candidate, spilling)).shortfall_bytes:
        return offloading
    streaming = replace(spilling, offloads_experts=has_experts, streams=True, floor_tokens=_POOL_TOKENS_WHILE_STREAMING)
    if candidate.problem.options.kv_cache_memory_bytes is not None or spilling is candidate:
        return streaming
    # The whole cache of a short context, or of a small model, can be less than the buffers that spilling takes.
    whole = replace(streaming, spills=candidate.spills, whole_context=True)
    if whole.shortfall_bytes:
        return whole if whole.shortfall_bytes < streaming.shortfall_bytes else streaming
    is_short = candidate.context <= _POOL_TOKENS_WHILE_STREAMING
    return whole if is_short or streaming.resident_tokens < _POOL_TOKENS_WHILE_STREAMING else streaming


def _spilling(candidate: Candidate) -> Candidate:
    """The candidate itself, if its pool is large enough or there is no tier to spill to."""
    if candidate.pool_pages < candidate.context_pages and candidate.context_pages > candidate.min_pool_pages:
        spilling = _free_device_memory(replace(candidate, spills=True))
        if spilling.host_pages + spilling.disk_pages > 0:
            return spilling
    return candidate


def _offloading_experts(candidate: Candidate, spilling: Candidate) -> Candidate:
    """The pool gets the whole context if that leaves the experts as much again, or if it cannot spill."""
    whole = replace(candidate, offloads_experts=True, floor_tokens=candidate.context)
    leaves_half = whole.expert_room_bytes >= whole.context_pages * whole.page_bytes
    is_short = candidate.context <= _POOL_TOKENS_BESIDE_EXPERTS
    if spilling is candidate or (whole.holds_context and (leaves_half or is_short)):
        return _with_longer_chunks(whole)
    return _with_longer_chunks(replace(spilling, offloads_experts=True, floor_tokens=_POOL_TOKENS_BESIDE_EXPERTS))


def _with_longer_chunks(candidate: Candidate) -> Candidate:
    options, room_bytes = candidate.problem.options, candidate.expert_room_bytes
    chunk_tokens = options.max_num_batched_tokens or _CHUNK_TOKENS_BESIDE_EXPERTS
    chunk_tokens = min(chunk_tokens, candidate.context * options.max_num_seqs)
    while chunk_tokens > candidate.chunk_tokens and room_bytes > 0:
        longer = replace(candidate, chunk_tokens=chunk_tokens)
        if room_bytes - longer.expert_room_bytes <= _MAX_CHUNK_SHARE_OF_EXPERTS * room_bytes:
            return longer
        chunk_tokens //= 2
    return candidate
