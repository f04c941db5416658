"""The arithmetic of one candidate layout: what each choice costs, and what that leaves for the KV pool.

The scheduler has one set of page tables, so every rank has as many pages; each holds its own layers' part of them.
"""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tonnage.core.options import DraftModel
from tonnage.core.sizes import KIB, MIB, ceil_div
from tonnage.planner.memory.activations import StepShape
from tonnage.planner.memory.allowances import request_reserve_bytes
from tonnage.planner.problem import Problem
from tonnage.planner.stages import Stage, balance, cut_for_pool, end_bytes
from tonnage.spec.kv_layout import PAGE_TOKENS, CacheLayout, pages_at_most

MIN_POOL_TOKENS = 256
# Reads run this many buffers ahead of attention. Together they hold more than a fast disk delivers during the rest of
# a layer, so it never idles; each is a read long enough to reach the disk's full speed.
STAGING_BUFFERS = 8
# On a GPU, each also takes longer to cross PCIe than its kernels take to launch.
_STAGING_BUFFER_BYTES = {"cpu": 2 * MIB, "cuda": 8 * MIB}
_PAGE_RECORD_BYTES = 320  # a page's entry in the scheduler and the prefix index
# An allowance. All buffers are fixed, so a graph owns no activations: only its launches, and a block of the driver's.
_GRAPH_BYTES, _GRAPH_LAYER_BYTES = 2 * MIB, 128 * KIB
_DRAFT_GRAPH_ROWS = (4, 8, 16, 32)
_ROWS_BESIDE_DRAFTS = 7  # the scheduler adds no draft to a larger step


def min_pool_pages(cache: CacheLayout, bidirectional_tokens: int = 0) -> int:
    """The smallest pool that can serve any context by spilling. A bidirectional range is written in one step."""
    return cache.state_pages + len(cache.groups) * ceil_div(MIN_POOL_TOKENS + bidirectional_tokens, PAGE_TOKENS)


class Overrun(NamedTuple):
    """The budget that a candidate exceeds, and by how much."""

    kind: str
    budget_bytes: int
    shortfall_bytes: int


@dataclass(frozen=True)
class Candidate:
    """One candidate plan: the ladder's choices as fields, and every size that follows from them as a property."""

    problem: Problem
    context: int
    chunk_tokens: int
    graph_rows: int  # the largest decode step that is captured
    raised: bool = False  # a GPU's budget may grow to its ceiling
    embedding_resident: bool = True
    spills: bool = False
    # For want of memory, routed experts leave the device; and then whole layers stream.
    offloads_experts: bool = False
    streams: bool = False
    floor_tokens: int = 0  # what those rungs make room for in the pool, if they can; it then takes no more
    whole_context: bool = False  # the pool must hold the whole context, not only the least that spilling needs
    cut: tuple[range, ...] = ()  # each stage's layers, where they are given

    # The stages' layers, and their parts of the pages.

    @cached_property
    def layer_runs(self) -> list[range]:
        """The cut that gives the largest pool, or else the one that spreads the weights evenly.

        A state's pages depend on the cut, so no search for the largest pool is exact if the model has any. With an even
        cut, more memory at least never gives less.
        """
        problem, shard, count = self.problem, self.problem.shard, self.problem.parallel.pipeline
        if self.cut or count == 1:
            return list(self.cut) or [range(len(shard.layer_bytes))]
        usable = [device.ceiling_bytes - device.runtime_bytes for device in map(problem.stage_budget, range(count))]
        sizes = list(shard.layer_bytes)
        sizes[0] += end_bytes(shard, first=True, last=False, embedding_resident=self.embedding_resident)
        sizes[0] += sum(problem.first_stage_items.values())
        sizes[-1] += end_bytes(shard, first=False, last=True, embedding_resident=self.embedding_resident)
        even, cache = balance(sizes, usable, shard.spec.stage_bounds), shard.cache
        if (
            self.floor_tokens
            or self._has_experts_off
            or cache.state_pages
            or cache.transient
            or sum(usable) < sum(sizes)
        ):
            return even
        # What a stage holds besides its layers hardly depends on the cut, so any cut shows it.
        trial = replace(self, cut=tuple(even))
        graph_bytes = trial._graphs * _GRAPH_LAYER_BYTES
        costs = [sum(sizes) + graph_bytes for sizes in zip(shard.layer_bytes, shard.layer_adapter_bytes, strict=True)]
        free = [
            trial._pool_budget_bytes(stage, raised=self.raised) + sum(costs[stage.layers.start : stage.layers.stop])
            for stage in trial.stages
        ]
        return cut_for_pool(shard, costs, free) or even

    @cached_property
    def _stage_caches(self) -> list[CacheLayout]:
        shard = self.problem.shard
        return [shard.cache.for_layers(shard.spec, layers) for layers in self.layer_runs]

    @cached_property
    def cache(self) -> CacheLayout:
        """Of the whole model."""
        state_pages = max(cache.state_pages for cache in self._stage_caches)
        return replace(self.problem.shard.whole_cache, state_pages=state_pages)

    @cached_property
    def page_bytes(self) -> int:
        """A page on the device that holds most of it."""
        return max(cache.page_bytes for cache in self._stage_caches)

    @cached_property
    def spilled_page_bytes(self) -> int:
        """A page in a lower tier, over all ranks."""
        return self.problem.parallel.tensor * sum(cache.spilled.page_bytes for cache in self._stage_caches)

    @cached_property
    def context_pages(self) -> int:
        return self.pages_for(self.context)

    @cached_property
    def min_pool_pages(self) -> int:
        if self.cache.transient or self.whole_context:
            return self.context_pages
        return min_pool_pages(self.cache, self.problem.shard.spec.bidirectional_tokens)

    @cached_property
    def _floor_pages(self) -> int:
        """The pool for which weights leave the device."""
        if self._fixed_pool_pages is not None:
            return self._fixed_pool_pages
        pages = self.pages_for(min(self.context, self.floor_tokens))
        return max(self._least_pages, pages + (0 if self.streams else self.cache.snapshot_pages))

    @cached_property
    def _least_pages(self) -> int:
        if self._fixed_pool_pages is not None:
            return self._fixed_pool_pages
        return self.min_pool_pages if self.spills else min(self.min_pool_pages, self.context_pages)

    def pages_for(self, tokens: int) -> int:
        return self.cache.pages_for(tokens, self.chunk_tokens)

    # What every rank allocates.

    @cached_property
    def step(self) -> StepShape:
        problem, cache = self.problem, self.cache
        sequences = min(problem.options.max_num_seqs, self.chunk_tokens)
        open_tokens = self.chunk_tokens * (problem.parallel.pipeline + 1)  # a window moves on only when a step ends
        table_pages = [pages_at_most(group.window, self.context, open_tokens) for group in cache.groups]
        # Sequences that share a prefix list the same pages, but each of a batch fits in the pool.
        max_pages = max(device.ceiling_bytes for device in problem.device_budgets) // self.page_bytes
        spec = problem.shard.spec
        return StepShape(
            rows=self.chunk_tokens,
            sequences=sequences,
            groups=len(cache.groups),
            table_slots=sum(max(pages, sequences * min(pages, max_pages)) for pages in table_pages),
            state_pages=cache.state_pages,
            device=problem.device,
            texts=bool(spec.text_embedding),
            adapter_slots=spec.adapter_slots.count if spec.adapter_slots else 0,
            mrope=bool(spec.tower and spec.tower.mrope_axes),
            bidirectional_tokens=spec.bidirectional_tokens,
            query_scaling=spec.query_scaling,
        )

    @cached_property
    def graph_sizes(self) -> tuple[int, ...]:
        most = min(self.graph_rows, self.step.sequences)
        return tuple(sorted({min(most, 1 << power) for power in range(most.bit_length() + 1)} - {0}))

    @cached_property
    def draft_graph_sizes(self) -> tuple[int, ...]:
        if not (self.graph_sizes and (speculation := self.problem.options.speculation)):
            return ()
        drafting = _ROWS_BESIDE_DRAFTS if isinstance(speculation, DraftModel) else 1  # sequences, at the most
        most = min(self.step.rows, _ROWS_BESIDE_DRAFTS + drafting * speculation.num_speculative_tokens)
        return tuple(sorted({min(most, rows) for rows in _DRAFT_GRAPH_ROWS} - {1}))

    @property
    def _graphs(self) -> int:
        return len(self.graph_sizes) + len(self.draft_graph_sizes)

    @cached_property
    def activations(self) -> dict[str, int]:
        sizes = self.problem.shard.activations.sizes(self.step, self.problem.threads)
        sizes["step"] = 4 * sum(math.prod(shape) for shape in self.step.fields().values())
        sizes["selection"] = 4 * (1 + self.step.logit_rows)
        sizes["drawn"] = 4 * self.step.rows
        sizes["load"] = self.problem.shard.load_buffer_bytes
        return sizes

    @cached_property
    def staging_pages(self) -> int:
        buffer_bytes = _STAGING_BUFFER_BYTES[self.problem.device]
        pages = max(1, buffer_bytes // self._stage_caches[0].spilled.wide_bytes)
        return min(pages, ceil_div(self.context, PAGE_TOKENS)) if self.spills else 0

    @property
    def _has_experts_off(self) -> bool:
        return self.offloads_experts or self.problem.asked_expert_bytes > 0

    @cached_property
    def staging(self) -> dict[str, int]:
        """The buffers that have a twin on the host."""
        experts = self.problem.shard.experts
        exchange = {"expert_exchange": experts.exchange_bytes(self.step.rows)} if self._has_experts_off else {}
        if not self.spills:
            return exchange
        ring = STAGING_BUFFERS * self.staging_pages * self._stage_caches[0].spilled.wide_bytes
        return {"kv_staging": ring, "staged_table": 4 * (3 + ceil_div(self.context, PAGE_TOKENS)), **exchange}

    # The devices.

    @cached_property
    def stages(self) -> list[Stage]:
        return [self._streaming(self._offloading(stage)) for stage in self._asked_stages]

    @cached_property
    def _asked_stages(self) -> list[Stage]:
        """With only those weights off the device that the user asked for."""
        problem, stages = self.problem, []
        # The host stops twice in a layer whose experts are off the device, so a step is that many more graphs.
        graph_layer_bytes = _GRAPH_LAYER_BYTES * (3 if self._has_experts_off else 1)
        for index, (layers, cache) in enumerate(zip(self.layer_runs, self._stage_caches, strict=True)):
            device = problem.stage_budget(index)
            items = {
                "runtime": device.runtime_bytes,
                "activations": sum(self.activations.values()),
                "graphs": self._graphs * (_GRAPH_BYTES + len(layers) * graph_layer_bytes),
                "staging": sum(self.staging.values()),
                **({} if index else problem.first_stage_items),
            }
            stage = Stage(problem.shard, device, layers, cache, self.embedding_resident, items)
            stages.append(self._as_asked(replace(stage, copies_experts=problem.copies_experts)))
        return stages

    def _as_asked(self, stage: Stage) -> Stage:
        problem = self.problem
        stream_bytes, expert_bytes = problem.asked_stream_bytes, problem.asked_expert_bytes
        if self.offloads_experts:  # streaming the rest of their layers too would free next to nothing
            stream_bytes, expert_bytes = 0, stream_bytes + expert_bytes
        while stage.streamed_bytes < stream_bytes and stage.streamed_count < len(stage.layers):
            stage = replace(stage, streamed_count=stage.streamed_count + 1)
        if expert_bytes and not problem.ram_is_a_tier:
            return stage.with_cache(problem.shard.experts.size_bytes(stage.expert_layers) - expert_bytes)
        while stage.offloaded_bytes < expert_bytes and stage.offloaded_count < len(stage.expert_layers):
            stage = replace(stage, offloaded_count=stage.offloaded_count + 1)
        return stage

    def _offloading(self, stage: Stage) -> Stage:
        """With as many more experts off the device as the pool's floor takes."""
        if not self.offloads_experts or self._spare_bytes(stage) >= 0:
            return stage
        least = self._without_experts(stage)
        if self._spare_bytes(least) <= 0:
            return max(stage, least, key=self._spare_bytes)
        if not self.problem.ram_is_a_tier:
            return least.with_cache(least.cache_slots * least.slot_bytes + self._spare_bytes(least))
        counts = range(stage.offloaded_count, least.offloaded_count + 1)
        fewest = bisect_left(counts, True, key=lambda n: self._spare_bytes(replace(stage, offloaded_count=n)) >= 0)
        return replace(stage, offloaded_count=counts[fewest])

    def _without_experts(self, stage: Stage) -> Stage:
        if self.problem.ram_is_a_tier:
            return replace(stage, offloaded_count=len(stage.expert_layers))
        return stage.with_cache(0)

    def _streaming(self, stage: Stage) -> Stage:
        """With as many more layers streamed as the pool's floor takes."""
        if not self.streams:
            return stage
        stages = (replace(stage, streamed_count=n) for n in range(stage.streamed_count, len(stage.layers) + 1))
        return max(stages, key=lambda each: min(0, self._spare_bytes(each)))  # the first best

    def _spare_bytes(self, stage: Stage) -> int:
        """What the device has beyond the stage and the pool's floor; negative if it lacks some."""
        return self._pool_budget_bytes(stage, raised=self.raised) - self._floor_pages * self._page_cost(stage)

    @cached_property
    def expert_room_bytes(self) -> int:
        """What the fullest device has for routed experts, beside the pool's floor."""
        return min(self._spare_bytes(self._without_experts(stage)) for stage in self._asked_stages)

    @cached_property
    def expert_bytes(self) -> int:
        """Of the routed experts that live in a lower tier, over all ranks."""
        return self.problem.parallel.tensor * sum(stage.offloaded_bytes for stage in self.stages)

    @cached_property
    def streamed_bytes(self) -> int:
        return self.problem.parallel.tensor * sum(stage.streamed_bytes for stage in self.stages)

    def _page_cost(self, stage: Stage) -> int:
        return stage.cache.page_bytes + (0 if self.problem.ram_is_a_tier else _PAGE_RECORD_BYTES)

    def _pool_budget_bytes(self, stage: Stage, *, raised: bool) -> int:
        """What the budget leaves for the pool; negative if the rest is over it."""
        free = (stage.device.ceiling_bytes if raised else stage.device.budget_bytes) - stage.fixed_bytes
        problem = self.problem
        if problem.ram_is_a_tier:
            return free
        records = (self.host_pages + self._wanted_disk_pages) * _PAGE_RECORD_BYTES
        beside = records + self.host_tier_bytes + problem.reserve_copies * self.reserve_bytes
        if problem.unified:
            processes = problem.server_bytes + self._behind_gpu_bytes(stage)
            return min(free, problem.host_budget_bytes - processes - beside - stage.fixed_bytes)
        return free - ceil_div(beside, problem.ranks_on_host)

    def _pages_within(self, *, raised: bool) -> int:
        costs = ((self._pool_budget_bytes(stage, raised=raised), self._page_cost(stage)) for stage in self.stages)
        return max(0, min(free // cost for free, cost in costs if cost))

    @cached_property
    def _fixed_pool_pages(self) -> int | None:
        size = self.problem.options.kv_cache_memory_bytes
        return None if size is None else size // self.page_bytes

    @cached_property
    def pool_pages(self) -> int:
        if self._fixed_pool_pages is not None:
            return self._fixed_pool_pages
        seq_pages = self.context_pages + self.cache.snapshot_pages
        most = self._floor_pages if self.floor_tokens else self.problem.options.max_num_seqs * seq_pages
        if self.cache.transient:  # the prompts of a step, and of each other step that is open
            step_pages = self.pages_for(self.chunk_tokens) + self.step.sequences
            open_steps = self.problem.parallel.pipeline + (1 if self.problem.device == "cuda" else 0)
            most = min(most, step_pages * open_steps)
        if (default_bytes := self.problem.default_pool_bytes) is not None:
            default_pages = default_bytes // (self.page_bytes * self.problem.ranks_on_host)
            most = min(most, max(seq_pages, default_pages))
        if self.spills:
            most = max(most, self.min_pool_pages)
        for_context = min(most if self.floor_tokens else self.context_pages, self._pages_within(raised=self.raised))
        return min(most, max(for_context, self._pages_within(raised=False)))

    def _shortfall(self, stage: Stage) -> int:
        return max(0, self._least_pages * self._page_cost(stage) - self._pool_budget_bytes(stage, raised=self.raised))

    @cached_property
    def shortfall_bytes(self) -> int:
        """What the fullest device lacks for its weights and the smallest pool that works."""
        return max(map(self._shortfall, self.stages))

    @cached_property
    def overrun(self) -> Overrun:
        """The budget that is too small, where there is a shortfall. With unified memory, it can be the host's."""
        problem, stage = self.problem, max(self.stages, key=self._shortfall)
        if problem.device == "cpu":  # the ranks share it equally
            return Overrun("memory", problem.host_budget_bytes, self.shortfall_bytes * problem.ranks_on_host)
        if self._pool_budget_bytes(stage, raised=True) < stage.device.ceiling_bytes - stage.fixed_bytes:
            return Overrun("memory", problem.host_budget_bytes, self.shortfall_bytes)
        return Overrun("GPU memory", stage.device.ceiling_bytes, self.shortfall_bytes)

    def items(self, stage: Stage) -> dict[str, int]:
        return {**stage.fixed_items, "kv_cache": self.pool_pages * stage.cache.page_bytes}

    @cached_property
    def holds_context(self) -> bool:
        """Whether a sequence of the whole context runs from the pool alone."""
        return self.shortfall_bytes == 0 and self.pool_pages >= self.context_pages

    @cached_property
    def resident_tokens(self) -> int:
        if self.shortfall_bytes:
            return 0
        return bisect_right(range(1, self.context + 1), self.pool_pages, key=self.pages_for)

    # The host and the disk.

    @cached_property
    def reserve_bytes(self) -> int:
        problem = self.problem
        return request_reserve_bytes(
            self.context, problem.host_budget_bytes, problem.shard.weight_bytes, problem.tower.waiting
        )

    def _on_host(self, size_bytes: int) -> int:
        """The part of something spread over all ranks that the fullest machine holds."""
        return ceil_div(size_bytes * self.problem.ranks_on_host, self.problem.parallel.ranks)

    def _behind_gpu_bytes(self, stage: Stage) -> int:
        """What the process of a rank on a GPU holds in RAM."""
        staged = sum(self.activations.get(name, 0) for name in ("step", "load", "states")) + sum(self.staging.values())
        tower = 0 if stage.layers.start else self.problem.tower.behind_gpu
        experts = sum(self.expert_activations(stage).values())
        return self.problem.rank_process_bytes + staged + stage.layer_staging_bytes + tower + experts

    def expert_activations(self, stage: Stage) -> dict[str, int]:
        """The buffers of the CPU's kernels, where they multiply experts behind a GPU."""
        problem, rows = self.problem, self.step.rows
        if problem.device == "cpu" or problem.copies_experts or not stage.offloaded_count:
            return {}
        scratch = problem.shard.activations.cpu_scratch_bytes(rows, problem.threads)
        return problem.shard.experts.arena_bytes(rows) | scratch

    @cached_property
    def host_budget_bytes(self) -> int:
        """Unified memory counts once, so what the GPU takes of it is not the host's."""
        on_device = max(sum(self.items(stage).values()) for stage in self.stages) if self.problem.unified else 0
        return self.problem.host_budget_bytes - on_device

    @cached_property
    def _host_base_bytes(self) -> int:
        """All that the host holds but what is behind a GPU: the KV tier, streamed weights and experts."""
        problem = self.problem
        if problem.device == "cuda":
            ranks = [self._behind_gpu_bytes(stage) for stage in self.stages]
        else:
            ranks = [sum(self.items(stage).values()) for stage in self.stages]
        fullest = sorted(ranks * problem.parallel.tensor)[-problem.ranks_on_host :]
        reserves = problem.reserve_copies * self.reserve_bytes
        return problem.server_bytes + sum(fullest) + reserves + self.pool_pages * _PAGE_RECORD_BYTES

    @cached_property
    def _host_free_bytes(self) -> int:
        """Behind GPUs: what the host has for streamed weights, experts and the KV tier."""
        return self.problem.host_budget_bytes - self._host_base_bytes - self._spilling_pages * _PAGE_RECORD_BYTES

    @cached_property
    def weights_on_host(self) -> bool:
        """Whether streamed weights come from RAM. They are read in every step, so they go before the KV tier."""
        least_cache = self.problem.parallel.tensor * sum(each.slots_within(0) * each.slot_bytes for each in self.stages)
        return self.problem.ram_is_a_tier and self._on_host(self.streamed_bytes + least_cache) <= self._host_free_bytes

    @cached_property
    def _host_expert_room_bytes(self) -> int:
        """Experts come before the KV tier too, but for as much of it as flags keep from the disk."""
        options, pages = self.problem.options, 0
        if self.spills and options.kv_host_bytes is not None:
            pages = options.kv_host_bytes // self.spilled_page_bytes
        elif options.kv_disk_bytes is not None:
            pages = max(0, self._spilling_pages - options.kv_disk_bytes // self.spilled_page_bytes)
        tier = pages * (self._on_host(self.spilled_page_bytes) + _PAGE_RECORD_BYTES)
        return self._host_free_bytes - tier - self._on_host(self.streamed_bytes if self.weights_on_host else 0)

    @cached_property
    def experts_on_host(self) -> bool:
        """Whether the experts that are off a GPU all lie in RAM. If not, they are on disk, behind a cache in RAM."""
        if not (self.problem.ram_is_a_tier and self.expert_bytes):
            return False
        return self._on_host(self.expert_bytes) <= self._host_expert_room_bytes

    def cache_slots(self, stage: Stage) -> int:
        """For experts that are on disk. Behind GPUs, the stages share the host's room as they do the experts."""
        if not (self.problem.ram_is_a_tier and stage.offloaded_count) or self.experts_on_host:
            return stage.cache_slots
        room_bytes = self._host_expert_room_bytes - 1  # a machine's part of a size is rounded up
        return stage.slots_within(stage.offloaded_bytes * room_bytes // self._on_host(self.expert_bytes))

    @cached_property
    def expert_cache_bytes(self) -> int:
        return self.problem.parallel.tensor * sum(self.cache_slots(stage) * stage.slot_bytes for stage in self.stages)

    @cached_property
    def _host_weight_bytes(self) -> int:
        """Behind GPUs, over all ranks."""
        if not self.problem.ram_is_a_tier:
            return 0
        experts = self.expert_bytes if self.experts_on_host else self.expert_cache_bytes
        return experts + (self.streamed_bytes if self.weights_on_host else 0)

    @cached_property
    def _spilling_pages(self) -> int:
        """By default the lower tiers hold a whole context, so a spilled request can leave the pool to the others."""
        return self.context_pages + self.cache.snapshot_pages + 1 if self.spills else 0

    @cached_property
    def host_pages(self) -> int:
        problem, size = self.problem, self.problem.options.kv_host_bytes
        if not self.spills or not (problem.ram_is_a_tier or self._fixed_pool_pages is not None):
            return 0  # where the device is RAM already, a tier in RAM makes sense only behind a pool of fixed size
        if not problem.ram_is_a_tier:
            return (size or 0) // self.spilled_page_bytes
        wanted = self._spilling_pages if size is None else size // self.spilled_page_bytes
        free = self._host_free_bytes - self._on_host(self._host_weight_bytes)
        return max(0, min(wanted, free // (self._on_host(self.spilled_page_bytes) + _PAGE_RECORD_BYTES)))

    @cached_property
    def host_tier_bytes(self) -> int:
        return self.host_pages * self.spilled_page_bytes

    @cached_property
    def _wanted_disk_pages(self) -> int:
        size = self.problem.options.kv_disk_bytes
        if size is None or not self.spills:
            return max(0, self._spilling_pages - self.host_pages)
        return min(size, self.problem.hardware.disk.free_bytes) // self.spilled_page_bytes

    @cached_property
    def disk_weight_bytes(self) -> int:
        """What weights take of the disk's free space. Experts first take the room of those that it holds."""
        experts = 0 if self.experts_on_host else max(0, self.expert_bytes - self.problem.hardware.disk.packed_bytes)
        return experts + (0 if self.weights_on_host else self.streamed_bytes)

    @cached_property
    def disk_pages(self) -> int:
        free = max(0, self.problem.hardware.disk.free_bytes - self.disk_weight_bytes)
        return min(self._wanted_disk_pages, free // self.spilled_page_bytes)

    @cached_property
    def host_peak_bytes(self) -> int:
        tiers = self._on_host(self.host_tier_bytes + self._host_weight_bytes)
        return self._host_base_bytes + tiers + (self.host_pages + self.disk_pages) * _PAGE_RECORD_BYTES
