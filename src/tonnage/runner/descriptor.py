"""The step descriptor: the one buffer through which a recording learns what a step holds."""

import math
from collections.abc import Sequence

import numpy as np

from tonnage.kernels.interface import Backend, StepSize, Tensor
from tonnage.planner.plan import RankPlan
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.scheduler import Work


class Descriptor:
    def __init__(self, plan: RankPlan, backend: Backend) -> None:
        self._backend = backend
        self._mirror = backend.mirror(plan.buffers["step"])
        self._host = _carve(self._mirror.host.view(np.int32), plan)
        self.fields = _carve(backend.view(self._mirror.device, "int32"), plan)

    def write(self, work: Sequence[Work]) -> list[int]:
        """Returns the step's tokens."""
        tokens: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []
        spans = []
        for request, start, rows in work:
            spans.append((len(tokens), rows, start))
            tokens += request.tokens[start : start + rows]
            positions += range(start, start + rows)
            lengths += [len(request.tokens)] * rows
        host = self._host
        host["rows"][0], host["span_count"][0] = len(tokens), len(work)
        host["tokens"][: len(tokens)] = tokens
        host["positions"][: len(tokens)] = positions
        host["lengths"][: len(tokens)] = lengths
        host["spans"][: len(work)] = spans
        if host["state_slots"].size:
            host["state_slots"][: len(work)] = [[page.slot for page in item.request.state] for item in work]

        for group, (ranges, slots) in enumerate(zip(host["ranges"], host["slots"], strict=True)):
            offset = 0
            for index, item in enumerate(work):
                table = item.request.tables[group]
                count = len(table.pages)
                ranges[index] = offset, table.first, count
                slots[offset : offset + count] = [page.slot if page.tier == DEVICE else -1 for page in table.pages]
                offset += count
        self._backend.send(self._mirror, 0, len(self._mirror.host))
        most_pages = int(host["ranges"][:, : len(work), 2].max())
        self._backend.expect(StepSize(len(tokens), len(work), max(item.rows for item in work), most_pages))
        return tokens


def _carve(values: Tensor, plan: RankPlan) -> dict[str, Tensor]:
    fields, offset = {}, 0
    for name, shape in plan.step.fields().items():
        fields[name] = values[offset : (offset := offset + math.prod(shape))].reshape(shape)
    return fields
