"""One pipeline stage's layers and what its device holds for them. Most plans have a single stage."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from tonnage.planner.memory.budgets import DeviceBudget
from tonnage.planner.problem import ShardSizes
from tonnage.spec.kv_layout import CacheLayout


@dataclass(frozen=True)
class Stage:
    """One pipeline stage of a candidate: its layers, which of their weights are elsewhere, and its device's bytes."""

    shard: ShardSizes
    device: DeviceBudget
    layers: range
    cache: CacheLayout  # this stage's part of each page
    embedding_resident: bool
    other_items: Mapping[str, int]  # all but the weights, their staging and the pool
    streamed_count: int = 0
    offloaded_count: int = 0  # of the layers whose routed experts are off the device
    cache_slots: int = 0  # for those experts, where the device's memory is RAM
    copies_experts: bool = False

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in self.layers if layer in self.shard.experts.moes)

    @cached_property
    def offloaded_layers(self) -> tuple[int, ...]:
        """The last ones: a chunk that has no result can stop before the very last."""
        return self.expert_layers[len(self.expert_layers) - self.offloaded_count :]

    @cached_property
    def offloaded_bytes(self) -> int:
        return self.shard.experts.size_bytes(self.offloaded_layers)

    @cached_property
    def slot_bytes(self) -> int:
        return self.shard.experts.slot_bytes(self.offloaded_layers)

    def slots_within(self, size_bytes: int) -> int:
        """The slots of a cache of about this size: no fewer than it needs, and no more than it can use."""
        experts, layers = self.shard.experts, self.offloaded_layers
        return min(experts.count(layers), max(experts.min_slots(layers), size_bytes // max(1, self.slot_bytes)))

    def with_cache(self, size_bytes: int) -> "Stage":
        """With all its experts on disk, behind a cache in the device's own memory."""
        offloaded = replace(self, offloaded_count=len(self.expert_layers))
        return replace(offloaded, cache_slots=offloaded.slots_within(size_bytes))

    @cached_property
    def expert_staging_bytes(self) -> int:
        return self.shard.experts.staging_bytes(self.offloaded_layers) if self.copies_experts else 0

    @cached_property
    def _layer_bytes(self) -> list[int]:
        """By the model's layer, without the experts that are off the device."""
        sizes = list(self.shard.layer_bytes)
        for layer in self.offloaded_layers if self.offloaded_count else ():
            sizes[layer] = self.shard.experts.dense_bytes[layer]
        return sizes

    @cached_property
    def streamed_layers(self) -> tuple[int, ...]:
        """Evenly spaced, so that each is read while the resident ones before it run."""
        layers, count = self.layers, self.streamed_count
        return tuple(layers[(i + 1) * len(layers) // count - 1] for i in range(count))

    @cached_property
    def streamed_bytes(self) -> int:
        return sum(self._layer_bytes[layer] for layer in self.streamed_layers)

    @cached_property
    def layer_staging_bytes(self) -> int:
        return 2 * max((self._layer_bytes[layer] for layer in self.streamed_layers), default=0)

    @cached_property
    def weight_bytes(self) -> int:
        shard, layers = self.shard, self.layers
        ends = end_bytes(shard, layers.start == 0, layers.stop == len(shard.layer_bytes), self.embedding_resident)
        return ends + sum(self._layer_bytes[layers.start : layers.stop]) - self.streamed_bytes

    @cached_property
    def adapter_bytes(self) -> int:
        return sum(self.shard.layer_adapter_bytes[self.layers.start : self.layers.stop])

    @cached_property
    def fixed_items(self) -> dict[str, int]:
        """Everything on the device but the pool."""
        items = {"runtime": 0, "weights": self.weight_bytes, **self.other_items}
        if self.adapter_bytes:
            items["adapters"] = self.adapter_bytes
        if self.cache_slots:
            items["expert_cache"] = self.cache_slots * self.slot_bytes
        items["staging"] += self.layer_staging_bytes + (self.expert_staging_bytes if self.offloaded_count else 0)
        return items

    @cached_property
    def fixed_bytes(self) -> int:
        return sum(self.fixed_items.values())


def end_bytes(shard: ShardSizes, first: bool, last: bool, embedding_resident: bool) -> int:
    """The first stage holds the embedding and the last the head; tied, and in one stage, they are one table."""
    input_bytes = shard.input_bytes(embedding_resident=embedding_resident, holds_head=last) if first else 0
    return input_bytes + (shard.head_bytes if last else 0)


def balance(layer_bytes: Sequence[int], budgets_bytes: Sequence[int], bounds: Sequence[int]) -> list[range]:
    """Cut the layers at `bounds` into one run for each budget, so that the fullest device is as empty as it can be."""
    ends, count, largest = _sums_before(bounds, layer_bytes), len(bounds) - 1, max(1, *budgets_bytes)
    budgets_bytes = [max(1, budget) * ends[-1] // largest for budget in budgets_bytes]  # only their ratios count

    def cut(permille: int) -> list[range]:
        runs = [range(0)]
        for index, budget in enumerate(budgets_bytes, 1):
            start, most = runs[-1].stop, count - (len(budgets_bytes) - index)
            stop = bisect_right(ends, ends[start] + max(1, budget) * permille // 1000) - 1
            runs.append(range(start, min(most, max(start + 1, stop))))
        return runs[1:]

    enough = 1000 * ends[-1] // max(1, min(budgets_bytes)) + 1
    return _in_layers(bounds, cut(bisect_left(range(enough), True, key=lambda n: cut(n)[-1].stop == count)))


def cut_for_pool(shard: ShardSizes, layer_bytes: Sequence[int], budgets_bytes: Sequence[int]) -> list[range] | None:
    """Cut the layers into one run for each budget, so that as many pages as can be fit beside them on every device."""
    layers, bounds = range(len(layer_bytes)), shard.spec.stage_bounds
    count, cache = len(bounds) - 1, shard.cache
    ends = _sums_before(bounds, layer_bytes)
    # A stage's part of a page is as large as that of the group of which it holds most.
    groups = [_sums_before(bounds, [g.layer_bytes if i in g.layers else 0 for i in layers]) for g in cache.groups]

    def cut(pages: int) -> list[range] | None:
        totals = [[end + pages * kv for end, kv in zip(ends, group, strict=True)] for group in groups]
        runs, start = [], 0
        for index, budget in enumerate(budgets_bytes, 1):
            fitting = min([bisect_right(total, total[start] + budget) for total in totals]) - 1
            stop = min(fitting, count - (len(budgets_bytes) - index))
            if stop <= start:
                return None
            runs.append(range(start, stop))
            start = stop
        return _in_layers(bounds, runs) if start == count else None

    most = (sum(budgets_bytes) - ends[-1]) // max(group[-1] for group in groups)
    too_many = bisect_left(range(most + 1), True, key=lambda pages: cut(pages) is None)
    return cut(too_many - 1) if too_many else None


def _sums_before(bounds: Sequence[int], layer_bytes: Sequence[int]) -> list[int]:
    sums = [0, *accumulate(layer_bytes)]
    return [sums[bound] for bound in bounds]


def _in_layers(bounds: Sequence[int], runs: Sequence[range]) -> list[range]:
    """From runs whose ends are indices into `bounds`."""
    return [range(bounds[run.start], bounds[run.stop]) for run in runs]
