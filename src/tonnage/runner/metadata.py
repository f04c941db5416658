"""Batch metadata: the one buffer through which a recorded program learns what a step holds."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tonnage.kernels.interface import Backend, StepSize, Tensor
from tonnage.kernels.spans import LONG_SPAN_ROWS
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Batch


class BatchMetadata:
    """A step's tokens, positions and page tables, as int32 arrays that the host writes and the device reads."""

    def __init__(self, plan: RankPlan, backend: Backend) -> None:
        self._backend, self._query_scaling = backend, plan.step.query_scaling
        self._staged = backend.allocate_staged(plan.buffers["step"])
        self._host = _split_fields(self._staged.host.view(np.int32), plan)
        self.fields = _split_fields(backend.view(self._staged.device, "int32"), plan)
        self._row_slots: list[int | None] = []

    def write(self, batch: Batch, adapter_slots: Sequence[int | None]) -> None:
        """With the slot of each span's adapter, if the model takes any."""
        positions: list[int] = []
        lengths: list[int] = []
        for (_, count, start), length in zip(batch.spans, batch.lengths, strict=True):
            positions += range(start, start + count)
            lengths += [length] * count
        host, rows, sequences = self._host, len(batch.tokens), len(batch.spans)
        host["rows"][0], host["span_count"][0] = rows, sequences
        host["tokens"][:rows] = batch.tokens
        host["positions"][:rows] = positions
        if host["mrope_positions"].size:
            host["mrope_positions"][:, :rows] = positions if batch.mrope_positions is None else batch.mrope_positions
        if host["last_visible"].size:
            host["last_visible"][:rows] = batch.last_visible or positions
        if scaling := self._query_scaling:
            scales = 1 + scaling.beta * np.log1p(host["positions"][:rows] // scaling.interval)
            host["query_scales"].view(np.float32)[:rows, 0] = scales
        host["lengths"][:rows] = lengths
        host["spans"][:sequences] = batch.spans
        host["ranges"][:, :sequences] = batch.ranges
        if host["state_slots"].size:
            host["state_slots"][:sequences] = batch.state_slots
        for (first_row, count, start), second in zip(batch.spans, batch.second_texts, strict=False):
            host["texts"][first_row : first_row + count] = (
                second is not None and np.arange(start, start + count) >= second
            )
        if adapter_slots:
            spans = zip(batch.spans, adapter_slots, strict=True)
            self._row_slots = [slot for (_, count, _), slot in spans for _ in range(count)]
            self._route(self._row_slots)

        # The slots come last, and most of their room is unused, so that is left out of the copy.
        host["slots"][: len(batch.slots)] = batch.slots
        self._backend.send(self._staged, 0, len(self._staged.host) - host["slots"].nbytes + 4 * len(batch.slots))
        longest = max(count for _, count, _ in batch.spans)
        is_listed = longest >= LONG_SPAN_ROWS and min(batch.slots, default=0) >= 0
        listed = tuple((row, count, start) for row, count, start in batch.spans) if is_listed else ()
        self._backend.expect(StepSize(rows, sequences, longest, listed))

    def keep_rows(self, rows: Sequence[int]) -> None:
        """These have moved to the top, for the rest of a pass, in which no call reads the spans."""
        self._host["rows"][0] = len(rows)
        if self._row_slots:
            self._route([self._row_slots[row] for row in rows])
        self._backend.send(self._staged, 0, len(self._staged.host) - self._host["slots"].nbytes)
        self._backend.expect(StepSize(len(rows)))

    def _route(self, row_slots: Sequence[int | None]) -> None:
        starts = self._host["adapter_starts"]
        by_slot: list[list[int]] = [[] for _ in starts[1:]]
        for row, slot in enumerate(row_slots):
            if slot is not None:
                by_slot[slot].append(row)
        starts[1:] = list(itertools.accumulate(map(len, by_slot)))
        self._host["adapter_order"][: starts[-1]] = list(itertools.chain(*by_slot))


def _split_fields(values: Tensor, plan: RankPlan) -> dict[str, Tensor]:
    fields, offset = {}, 0
    for name, shape in plan.step.fields().items():
        fields[name] = values[offset : offset + math.prod(shape)].reshape(shape)
        offset += math.prod(shape)
    return fields
