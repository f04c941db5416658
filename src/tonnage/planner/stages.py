"""One pipeline stage's layers and what its device holds for them. Most plans have a single stage."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tonnage.planner.memory.budgets import DeviceBudget
from tonnage.planner.problem import ShardSizes
from tonnage.spec.kv_layout import CacheLayout


@dataclass(frozen=True)
class Stage:
    share: ShardSizes
    room: DeviceBudget
    layers: range
    cache: CacheLayout  # this stage's share of each page
    embedding_resident: bool
    other_items: Mapping[str, int]  # all but the weights, their staging and the pool
    streamed_count: int = 0

    @cached_property
    def streamed_layers(self) -> tuple[int, ...]:
        """Evenly spaced, so that each is read while the resident ones before it run."""
        layers, count = self.layers, self.streamed_count
        return tuple(layers[(i + 1) * len(layers) // count - 1] for i in range(count))

    @cached_property
    def streamed_bytes(self) -> int:
        return sum(self.share.layer_bytes[layer] for layer in self.streamed_layers)

    @cached_property
    def layer_staging_bytes(self) -> int:
        return 2 * max((self.share.layer_bytes[layer] for layer in self.streamed_layers), default=0)

    @cached_property
    def weight_bytes(self) -> int:
        share, layers = self.share, self.layers
        ends = end_bytes(share, layers.start == 0, layers.stop == len(share.layer_bytes), self.embedding_resident)
        return ends + sum(share.layer_bytes[layers.start : layers.stop]) - self.streamed_bytes

    @cached_property
    def adapter_bytes(self) -> int:
        return sum(self.share.layer_adapter_bytes[self.layers.start : self.layers.stop])

    @cached_property
    def fixed_items(self) -> dict[str, int]:
        """Everything on the device but the pool."""
        items = {"runtime": 0, "weights": self.weight_bytes, **self.other_items}
        if self.adapter_bytes:
            items["adapters"] = self.adapter_bytes
        items["staging"] += self.layer_staging_bytes
        return items

    @cached_property
    def fixed_bytes(self) -> int:
        return sum(self.fixed_items.values())


def end_bytes(share: ShardSizes, first: bool, last: bool, embedding_resident: bool) -> int:
    """The first stage holds the embedding and the last the head; tied, and in one stage, they are one table."""
    own_table = first and embedding_resident and not (last and share.spec.tied)
    return own_table * share.embedding_bytes + first * share.added_embedding_bytes + last * share.head_bytes


def balance(layer_bytes: Sequence[int], rooms_bytes: Sequence[int]) -> list[range]:
    """Cut the layers into one run for each room, so that the fullest room is as empty as it can be."""
    ends, largest = [0, *accumulate(layer_bytes)], max(1, *rooms_bytes)
    rooms_bytes = [max(1, room) * ends[-1] // largest for room in rooms_bytes]  # only their ratios count

    def cut(permille: int) -> list[range]:
        runs = [range(0)]
        for index, room in enumerate(rooms_bytes, 1):
            start, most = runs[-1].stop, len(layer_bytes) - (len(rooms_bytes) - index)
            stop = bisect_right(ends, ends[start] + max(1, room) * permille // 1000) - 1
            runs.append(range(start, min(most, max(start + 1, stop))))
        return runs[1:]

    enough = 1000 * ends[-1] // max(1, min(rooms_bytes)) + 1
    return cut(bisect_left(range(enough), True, key=lambda n: cut(n)[-1].stop == len(layer_bytes)))


def cut_for_pool(share: ShardSizes, layer_bytes: Sequence[int], rooms_bytes: Sequence[int]) -> list[range] | None:
    """Cut the layers into one run for each room, so that as many pages as can be fit beside them in every room."""
    count, cache = len(layer_bytes), share.whole_cache.share(share.spec, range(len(layer_bytes)))
    ends = [0, *accumulate(layer_bytes)]
    # A stage's share of a page is as large as that of the group of which it holds most.
    groups = [[0, *accumulate(g.layer_bytes * (i in g.layers) for i in range(count))] for g in cache.groups]

    def cut(pages: int) -> list[range] | None:
        totals = [[end + pages * kv for end, kv in zip(ends, group, strict=True)] for group in groups]
        runs, start = [], 0
        for index, room in enumerate(rooms_bytes, 1):
            fitting = min([bisect_right(total, total[start] + room) for total in totals]) - 1
            stop = min(fitting, count - (len(rooms_bytes) - index))
            if stop <= start:
                return None
            runs.append(range(start, stop))
            start = stop
        return runs if start == count else None

    most = (sum(rooms_bytes) - ends[-1]) // max(group[-1] for group in groups)
    too_many = bisect_left(range(most + 1), True, key=lambda pages: cut(pages) is None)
    return cut(too_many - 1) if too_many else None
