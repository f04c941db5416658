"""A step as the ranks see it: plain numbers, which stay true however the scheduler's tables change afterwards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tonnage.core.jobs import TokenLogprobs
from tonnage.kernels.interface import Draw
from tonnage.runner.draws import next_draw
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.request import Request
from tonnage.scheduler.scheduler import Step


class Batch(NamedTuple):
    moves: list[tuple[int, int, int, int, bool]]  # a page's group, then the other fields of its Move
    tokens: list[int]  # t < 0 stands for the token of draw -1 - t of the previous batch
    spans: list[tuple[int, int, int]]  # see PagedCache, for this and for the ranges and slots of each group
    lengths: list[int]  # of each span's sequence, as far as it is known
    ranges: list[list[tuple[int, int, int]]]
    slots: list[list[int]]
    state_slots: list[list[int]]
    spilled: list[list[tuple[int, int]]]  # for a spilled request: by group, the tier and slot of each page
    logit_rows: list[int]
    draws: Iterable[Draw]  # one for each of those rows. Some are large, so each is made when it is needed.


class Outcome(NamedTuple):
    results: list[TokenLogprobs]  # one for each draw
    lost: list[tuple[int, str]]  # the index of each move that failed, and why
    error: str | None  # why the pass failed, so that none of it counts


def write_batch(step: Step, fed: Mapping[Request, int], vocab_size: int) -> tuple[Batch, list[slice]]:
    """Also returns which of the draws belong to each piece of work. `fed` gives a request's draw in the last batch."""
    tokens: list[int] = []
    logit_rows: list[int] = []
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
            logit_rows.append(first_row + position - start)
            wanted.append((request, position))
        shares.append(slice(first_draw, len(wanted)))
        for group, table in enumerate(request.tables):
            ranges[group].append((len(slots[group]), table.first, len(table.pages)))
            slots[group] += [page.slot if page.tier == DEVICE else -1 for page in table.pages]
    return Batch(
        moves=[(move.page.group, *move[1:]) for move in step.moves],
        tokens=tokens,
        spans=spans,
        lengths=lengths,
        ranges=ranges,
        slots=slots,
        state_slots=[[page.slot for page in work.request.state] for work in step.work if work.request.state],
        spilled=[[(page.tier, page.slot) for page in table.pages] for table in tables] if step.spilled else [],
        logit_rows=logit_rows,
        draws=(_draw(request, position, vocab_size) for request, position in wanted),
    ), shares


def _positions(request: Request, start: int, end: int) -> Sequence[int]:
    """Those whose logits score the prompt, then those that give a token: one for each draft, and one more."""
    draws = request.drafts + 1 if end >= len(request.tokens) and request.job.max_tokens else 0
    drawn, unscored = range(end - draws, end), request.unscored
    return [*range(max(start, unscored.start), min(end, unscored.stop)), *drawn] if unscored else drawn


def _draw(request: Request, position: int, vocab_size: int) -> Draw:
    if position in request.unscored:
        return Draw(request.tokens[position + 1], min(request.job.sampling.prompt_logprobs or 0, vocab_size))
    return next_draw(request, position + 1, vocab_size)
