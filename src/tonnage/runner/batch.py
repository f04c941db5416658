"""A step as the ranks see it: plain numbers, which stay true however the scheduler's tables change afterwards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tonnage.core.jobs import TokenLogprobs
from tonnage.kernels.interface import Draw
from tonnage.runner.draws import next_draw
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.request import Request
from tonnage.scheduler.scheduler import Step, Work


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
    spans, lengths, shares = [], [], []
    for work in step.work:
        (request, start, rows), first_row, first_draw = work, len(tokens), len(logit_rows)
        spans.append((first_row, rows, start))
        lengths.append(max(len(request.tokens), start + rows))
        tokens += request.tokens[start : start + rows] or [-1 - fed[request]]
        logit_rows += [first_row + position - start for some in _positions(work) for position in some]
        shares.append(slice(first_draw, len(logit_rows)))

    tables = list(zip(*(work.request.tables for work in step.work), strict=True))  # by group
    ranges: list[list[tuple[int, int, int]]] = [[] for _ in tables]
    slots: list[list[int]] = [[] for _ in tables]
    for group, alike in enumerate(tables):
        for table in alike:
            ranges[group].append((len(slots[group]), table.first, len(table.pages)))
            slots[group] += [page.slot if page.tier == DEVICE else -1 for page in table.pages]
    return Batch(
        moves=[(move.page.group, *move[1:]) for move in step.moves],
        tokens=tokens,
        spans=spans,
        lengths=lengths,
        ranges=ranges,
        slots=slots,
        state_slots=[[page.slot for page in work.request.state] for work in step.work],
        spilled=[[(page.tier, page.slot) for page in table.pages] for (table,) in tables] if step.spilled else [],
        logit_rows=logit_rows,
        draws=_draws(step.work, vocab_size),
    ), shares


def _positions(work: Work) -> tuple[range, range]:
    """Those whose logits score the prompt, and those that give a token: one for each draft, and one more."""
    request, start, rows = work
    end = start + rows
    draws = request.drafts + 1 if end >= len(request.tokens) and request.job.max_tokens else 0
    return range(max(start, request.unscored.start), min(end, request.unscored.stop)), range(end - draws, end)


def _draws(step_work: Sequence[Work], vocab_size: int) -> Iterator[Draw]:
    for work in step_work:
        request, (scored, drawn) = work.request, _positions(work)
        for position in scored:
            yield Draw(request.tokens[position + 1], min(request.job.sampling.prompt_logprobs or 0, vocab_size))
        for position in drawn:
            yield next_draw(request, position + 1, vocab_size)
