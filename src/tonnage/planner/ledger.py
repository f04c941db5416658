"""The arithmetic of one candidate layout: what each choice costs, and what that leaves for the KV pool."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from tonnage.core.options import Options
from tonnage.core.sizes import KIB, MIB, ceil_div
from tonnage.models.spec import ModelSpec
from tonnage.models.weights import Matrix
from tonnage.planner.activations import Activations, StepShape
from tonnage.planner.cache import PAGE_TOKENS, CacheLayout, lay_out_cache
from tonnage.planner.hardware import Hardware
from tonnage.planner.weights import bundle_bytes

MIN_POOL_TOKENS = 256
# Reads run this many buffers ahead of attention. Together they hold more than a fast disk delivers during the rest of
# a layer, so it never idles; each is a read long enough to reach the disk's full speed.
STAGING_BUFFERS = 8
_STAGING_BUFFER_BYTES = 2 * MIB
_LOAD_BUFFER_BYTES = 4 * MIB
_PAGE_RECORD_BYTES = 320  # a page's entry in the scheduler and the prefix index

# Allowances, measured on a server under load: the interpreter with its libraries, and the tokenizer's tables. Those
# take more while they load, but less than the weights, which are not there yet.
_RUNTIME_BYTES = {"cpu": 80 * MIB, "reference": 640 * MIB}
_TOKENIZER_BYTES_PER_TOKEN = 512
# What a process that has made its plan still has to import and start.
_STILL_TO_START_BYTES = 44 * MIB


def least_pool_pages(cache: CacheLayout) -> int:
    """The smallest pool that can serve any context by spilling."""
    return cache.state_pages + len(cache.groups) * MIN_POOL_TOKENS // PAGE_TOKENS


class Problem:
    """What is to be fitted, and the sizes that no choice changes."""

    def __init__(self, spec: ModelSpec, hardware: Hardware, options: Options) -> None:
        self.spec, self.hardware, self.options = spec, hardware, options
        self.cache: CacheLayout = lay_out_cache(spec, options.kv_cache_dtype or spec.dtype)
        self.activations = Activations(spec, self.cache)
        self.layer_bytes = [bundle_bytes(layer.weights, spec.dtype) for layer in spec.layers]
        self.embedding_bytes = 0 if spec.tied else bundle_bytes([spec.embedding], spec.dtype)
        self.head_bytes = bundle_bytes([spec.final_norm.scale, spec.head], spec.dtype)
        self.weight_bytes = self.embedding_bytes + sum(self.layer_bytes) + self.head_bytes
        widest_row_bytes = max(
            4 * max(w.columns, w.rows if w.quantized else 0) for w in spec.weights if isinstance(w, Matrix)
        )
        self.load_buffer_bytes = max(_LOAD_BUFFER_BYTES, widest_row_bytes)

        share = options.gpu_memory_utilization
        limits = (hardware.available_bytes, options.memory_limit, int(share * hardware.total_bytes) if share else None)
        self.budget_bytes = min(limit for limit in limits if limit is not None)
        interpreter = max(_RUNTIME_BYTES[options.backend], hardware.process_bytes + _STILL_TO_START_BYTES)
        self.runtime_bytes = interpreter + _TOKENIZER_BYTES_PER_TOKEN * spec.vocab_size + 128 * KIB * hardware.threads


@dataclass(frozen=True)
class Ledger:
    problem: Problem
    context: int
    chunk_tokens: int
    embedding_resident: bool = True
    streamed_count: int = 0
    spills: bool = False
    least_pool: bool = False  # weights stream for want of room, so the pool takes no more than it must

    @cached_property
    def streamed_layers(self) -> tuple[int, ...]:
        """Evenly spaced, so that each is read while the resident ones before it run."""
        layers, count = len(self.problem.layer_bytes), self.streamed_count
        return tuple((i + 1) * layers // count - 1 for i in range(count))

    @cached_property
    def streamed_bytes(self) -> int:
        return sum(self.problem.layer_bytes[layer] for layer in self.streamed_layers)

    @cached_property
    def context_pages(self) -> int:
        return self.pages_for(self.context)

    @cached_property
    def least_pool_pages(self) -> int:
        return least_pool_pages(self.problem.cache)

    @cached_property
    def staging_pages(self) -> int:
        pages = max(1, _STAGING_BUFFER_BYTES // self.problem.cache.spilled_layer_bytes)
        return min(pages, ceil_div(self.context, PAGE_TOKENS)) if self.spills else 0

    @cached_property
    def host_pages(self) -> int:
        """The device is RAM already, so a tier in RAM makes sense only behind a pool of fixed size."""
        options = self.problem.options
        if not self.spills or options.kv_cache_memory_bytes is None:
            return 0
        return self._tier_pages(options.kv_host_bytes or 0)

    @cached_property
    def disk_pages(self) -> int:
        """By default the lower tiers hold a whole context, so a spilled request can leave the pool to the others."""
        if not self.spills:
            return 0
        size = self.problem.options.kv_disk_bytes
        if size is None:
            size = max(0, self.context_pages + 1 - self.host_pages) * self.problem.cache.spilled_page_bytes
        return self._tier_pages(min(size, max(0, self.problem.hardware.disk.free_bytes - self.streamed_bytes)))

    @cached_property
    def step(self) -> StepShape:
        cache, sequences = self.problem.cache, min(self.problem.options.max_num_seqs, self.chunk_tokens)
        table_pages = ceil_div(self.context, PAGE_TOKENS)
        # Sequences that share a prefix list the same pages, but each of a batch fits in the pool.
        batch_slots = sequences * min(table_pages, self.problem.budget_bytes // cache.page_bytes)
        slots = max(table_pages, batch_slots)
        return StepShape(self.chunk_tokens, sequences, len(cache.groups), slots, cache.state_pages)

    @cached_property
    def activations(self) -> dict[str, int]:
        sizes = self.problem.activations.sizes(self.step, self.problem.hardware.threads)
        sizes["step"] = 4 * sum(math.prod(shape) for shape in self.step.fields().values())
        sizes["selection"] = 4 * (1 + self.step.logit_rows)
        sizes["load"] = self.problem.load_buffer_bytes
        return sizes

    @cached_property
    def staging(self) -> dict[str, int]:
        sizes = {}
        if self.spills:
            sizes["kv_staging"] = STAGING_BUFFERS * self.staging_pages * self.problem.cache.spilled_layer_bytes
            sizes["staged_table"] = 4 * (3 + ceil_div(self.context, PAGE_TOKENS))
        if self.streamed_layers:
            sizes["layer_staging"] = 2 * max(self.problem.layer_bytes[layer] for layer in self.streamed_layers)
        return sizes

    @cached_property
    def weight_bytes(self) -> int:
        absent = self.streamed_bytes + (0 if self.embedding_resident else self.problem.embedding_bytes)
        return self.problem.weight_bytes - absent

    @cached_property
    def reserve_bytes(self) -> int:
        """At least one request of the whole context, with logprobs; more for a larger server, if it has room."""
        least = 32 * MIB + self.context * KIB
        return max(least, min(self.problem.budget_bytes // 16, 112 * MIB + self.problem.weight_bytes // 16))

    @cached_property
    def fixed_items(self) -> dict[str, int]:
        """Everything on the device but the pool."""
        return {
            "runtime": self.problem.runtime_bytes + (self.host_pages + self.disk_pages) * _PAGE_RECORD_BYTES,
            "weights": self.weight_bytes,
            "activations": sum(self.activations.values()),
            "graphs": 0,
            "staging": sum(self.staging.values()),
        }

    @cached_property
    def host_tier_bytes(self) -> int:
        return self.host_pages * self.problem.cache.spilled_page_bytes

    @cached_property
    def room_bytes(self) -> int:
        """What the budget leaves for the pool; negative if the rest is over it."""
        return self.problem.budget_bytes - sum(self.fixed_items.values()) - self.host_tier_bytes - self.reserve_bytes

    @cached_property
    def pool_pages(self) -> int:
        options, page_bytes = self.problem.options, self.problem.cache.page_bytes
        if options.kv_cache_memory_bytes is not None:
            return options.kv_cache_memory_bytes // page_bytes
        most = self.least_pool_pages if self.least_pool else options.max_num_seqs * self.context_pages
        if self.spills:
            most = max(most, self.least_pool_pages)
        return max(0, min(most, self.room_bytes // (page_bytes + _PAGE_RECORD_BYTES)))

    @cached_property
    def items(self) -> dict[str, int]:
        items = {**self.fixed_items, "kv_cache": self.pool_pages * self.problem.cache.page_bytes}
        items["runtime"] += self.pool_pages * _PAGE_RECORD_BYTES
        return items

    @cached_property
    def peak_bytes(self) -> int:
        return sum(self.items.values()) + self.host_tier_bytes + self.reserve_bytes

    @cached_property
    def shortfall_bytes(self) -> int:
        """What the budget lacks for the weights and the smallest pool that works."""
        pages = self.pool_pages
        if self.problem.options.kv_cache_memory_bytes is None:
            pages = self.least_pool_pages if self.spills else min(self.least_pool_pages, self.context_pages)
        return max(0, pages * (self.problem.cache.page_bytes + _PAGE_RECORD_BYTES) - self.room_bytes)

    @cached_property
    def holds_context(self) -> bool:
        """Whether a sequence of the whole context runs from the pool alone."""
        return self.shortfall_bytes == 0 and self.pool_pages >= self.context_pages

    @cached_property
    def resident_tokens(self) -> int:
        if self.shortfall_bytes:
            return 0
        return bisect_right(range(1, self.context + 1), self.pool_pages, key=self.pages_for)

    def pages_for(self, tokens: int) -> int:
        return self.problem.cache.pages_for(tokens, self.chunk_tokens)

    def _tier_pages(self, size_bytes: int) -> int:
        return size_bytes // self.problem.cache.spilled_page_bytes
