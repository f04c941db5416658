"""A step as the ranks see it: plain numbers, which stay true however the scheduler's tables change afterwards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tonnage.core.sequences import Adapter, PlacedImage, TokenLogprobs
from tonnage.kernels.interface import SampleRequest
from tonnage.runner.sampling import next_draw
from tonnage.scheduler.pages import DEVICE, Move
from tonnage.scheduler.scheduler import ScheduledSeq, Step
from tonnage.scheduler.sequence import PageTable, Request
from tonnage.spec.model import ModelSpec

Spilled = list[tuple[int, int, int]]  # the tier, slot and number of each page of a table that is off the device


class PageCopy(NamedTuple):
    """A Move, with its page's group in place of the page."""

    group: int
    device_slot: int
    tier: int
    tier_slot: int
    inward: bool

    @classmethod
    def of(cls, move: Move) -> Self:
        return cls(move.page.group, *move[1:])


class ImageRows(NamedTuple):
    span: int
    image: PlacedImage
    first: int  # of the image's rows
    places: list[int]  # the step's rows that take that one and the next


class Batch(NamedTuple):
    moves: list[PageCopy]
    tokens: list[int]  # t < 0 stands for the token of draw -1 - t of the previous batch
    spans: list[tuple[int, int, int]]  # see PagedCache, for this and for the ranges and slots of each group
    lengths: list[int]  # of each span's sequence, as far as it is known
    ranges: list[list[tuple[int, int, int]]]
    slots: list[list[int]]
    state_slots: list[list[int]]
    spilled: list[Spilled]  # for a spilled request: by group
    images: list[ImageRows]
    adapters: list[Adapter | None]  # by span, if the model takes any
    second_texts: list[int | None]  # by span, if the model tells them apart
    result_rows: list[int]  # those whose logits are wanted, or whose final states
    draws: Iterable[SampleRequest]  # one for each row of logits. Some are large, so each is made when it is needed.

    @classmethod
    def from_lists(cls, fields: list[Any]) -> Self:
        """As it reaches another process."""
        batch = cls(*fields)
        images: Any = batch.images
        adapters: Any = batch.adapters
        return batch._replace(
            moves=list(map(PageCopy._make, batch.moves)),
            images=[ImageRows(span, PlacedImage(*image), *rows) for span, image, *rows in images],
            adapters=[adapter and Adapter(*adapter) for adapter in adapters],
            draws=map(SampleRequest._make, batch.draws),
        )


class Failure(NamedTuple):
    """Of one move, or of one span's image or adapter."""

    number: int
    why: str


class StepOutput(NamedTuple):
    results: list[TokenLogprobs]  # one for each draw
    states: NDArray[np.float32] | None  # in their place, from a pooling model
    lost_moves: list[Failure]
    failed_spans: list[Failure]
    error: str | None  # why the pass failed, so that none of it counts

    @classmethod
    def from_lists(cls, fields: list[Any]) -> Self:
        """As it reaches another process."""
        results, states, lost_moves, failed_spans, error = fields
        failures = (list(map(Failure._make, each)) for each in (lost_moves, failed_spans))
        return cls._make((list(map(TokenLogprobs._make, results)), states, *failures, error))

    @classmethod
    def joined(cls, outcomes: Sequence[Self], sampler: int) -> Self:
        """Of all ranks, of which one has the results."""
        return outcomes[sampler]._replace(
            lost_moves=[failure for outcome in outcomes for failure in outcome.lost_moves],
            failed_spans=[failure for outcome in outcomes for failure in outcome.failed_spans],
            error=next(filter(None, (outcome.error for outcome in outcomes)), None),
        )


def write_batch(step: Step, fed: Mapping[Request, int], spec: ModelSpec) -> tuple[Batch, list[slice]]:
    """Also returns which results belong to each piece of work. `fed` gives a request's draw in the last batch."""
    tokens: list[int] = []
    result_rows: list[int] = []
    wanted: list[tuple[Request, int]] = []  # with the position whose logits each draw takes
    spans, lengths, shares, tables = [], [], [], step.work[0].request.tables
    ranges: list[list[tuple[int, int, int]]] = [[] for _ in tables]
    slots: list[list[int]] = [[] for _ in tables]
    for request, start, rows in step.work:
        first_row, first_draw, end = len(tokens), len(wanted), start + rows
        spans.append((first_row, rows, start))
        lengths.append(max(len(request.tokens), end))
        tokens += request.tokens[start:end] or [-1 - fed[request]]
        for position in _positions(request, start, end):
            result_rows.append(first_row + position - start)
            wanted.append((request, position))
        shares.append(slice(first_draw, len(wanted)))
        for group, table in enumerate(request.tables):
            ranges[group].append((len(slots[group]), table.first, len(table.pages)))
            slots[group] += [page.slot if page.tier == DEVICE else -1 for page in table.pages]
    return Batch(
        moves=list(map(PageCopy.of, step.moves)),
        tokens=tokens,
        spans=spans,
        lengths=lengths,
        ranges=ranges,
        slots=slots,
        state_slots=[[page.slot for page in work.request.state] for work in step.work if work.request.state],
        spilled=list(map(spilled_pages, tables)) if step.spilled else [],
        images=list(_images(step.work, spans, spec.tower.token)) if spec.tower else [],
        adapters=[work.request.job.adapter for work in step.work] if spec.adapter_slots else [],
        second_texts=[work.request.job.second_text for work in step.work] if spec.text_embedding else [],
        result_rows=result_rows,
        draws=() if spec.pooler else (_draw(request, position, spec.vocab_size) for request, position in wanted),
    ), shares


def spilled_pages(table: PageTable) -> Spilled:
    return sorted((page.tier, page.slot, n) for n, page in enumerate(table.pages, table.first) if page.tier != DEVICE)


def _images(work: list[ScheduledSeq], spans: list[tuple[int, int, int]], token: int) -> Iterator[ImageRows]:
    for span, (request, start, rows) in enumerate(work):
        tokens, shift = request.tokens, spans[span][0] - start
        for image in request.images_in(start, rows):
            inside = range(max(start, image.start), min(start + rows, image.stop))
            if places := [position + shift for position in inside if tokens[position] == token]:
                yield ImageRows(span, image, tokens[image.start : inside.start].count(token), places)


def _positions(request: Request, start: int, end: int) -> Sequence[int]:
    """Those that score or pool the prompt, then those that give a token: one for each draft, and one more."""
    draws = request.drafts + 1 if end >= len(request.tokens) and request.job.max_tokens else 0
    drawn, unreported = range(end - draws, end), request.unreported
    return [*range(max(start, unreported.start), min(end, unreported.stop)), *drawn] if unreported else drawn


def _draw(request: Request, position: int, vocab_size: int) -> SampleRequest:
    if position in request.unreported:
        return SampleRequest(request.tokens[position + 1], min(request.job.sampling.prompt_logprobs or 0, vocab_size))
    return next_draw(request, position + 1, vocab_size)
