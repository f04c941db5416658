"""The model runner's input and output. A batch is plain numbers, which stay true as the scheduler's tables change."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tonnage.core.sequences import Adapter, PlacedImage, TokenLogprobs
from tonnage.kernels.interface import SampleRequest
from tonnage.runner.positions import last_visible, mrope_positions
from tonnage.runner.sampling import sample_request
from tonnage.scheduler.pages import DEVICE, Move
from tonnage.scheduler.sequence import PageTable, Sequence
from tonnage.scheduler.step import ScheduledSeq, Step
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
        return cls(move.page.group, move.device_slot, move.tier, move.tier_slot, move.inward)


class ImageRows(NamedTuple):
    """The part of an image's embeddings that one step needs, and the placeholders that they replace."""

    span: int
    image: PlacedImage
    first: int  # of the image's rows
    places: list[int]  # the step's rows that take that one and the next


class Batch(NamedTuple):
    """The input of one forward pass. A span is one sequence's tokens; `slots` and `ranges` are the block tables."""

    moves: list[PageCopy]
    tokens: list[int]  # t < 0 stands for the token of sample -1 - t of the previous batch
    spans: list[tuple[int, int, int]]  # see PagedCache, for this, for the ranges of each group, and for the slots
    lengths: list[int]  # of each span's sequence, as far as it is known
    ranges: list[list[tuple[int, int, int]]]
    slots: list[int]
    state_slots: list[list[int]]
    spilled: list[Spilled]  # for a spilled sequence: by group
    images: list[ImageRows]  # a rank of a later stage may not be sent them
    has_images: bool
    mrope_positions: NDArray[np.int32] | None  # this and the next only if images make them differ from the positions
    last_visible: list[int]
    adapters: list[Adapter | None]  # by span, if the model takes any
    second_texts: list[int | None]  # by span, if the model tells them apart
    result_rows: list[int]  # those whose logits are wanted, or whose final states
    # One for each row of logits. Some are large, so each is made when it is needed.
    sample_requests: Iterable[SampleRequest]
    # Some of those need the previous batch's tokens, so they are not read at the launch, but given to `sample` later.
    samples_late: bool = False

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
            sample_requests=map(SampleRequest._make, batch.sample_requests),
        )


class Failure(NamedTuple):
    """The failure of one move, or of one span's image, adapter or experts."""

    number: int
    why: str
    is_disk_fault: bool = False  # a span failed through no fault of its request


class StepOutput(NamedTuple):
    """The output of one forward pass (vLLM's `ModelRunnerOutput`)."""

    results: list[TokenLogprobs]  # one for each sample request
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
    def joined(cls, outputs: list[Self], sampler: int) -> Self:
        """Merge the outputs of all ranks, of which `sampler` has the results."""
        return outputs[sampler]._replace(
            lost_moves=[failure for output in outputs for failure in output.lost_moves],
            failed_spans=[failure for output in outputs for failure in output.failed_spans],
            error=next(filter(None, (output.error for output in outputs)), None),
        )


def write_batch(step: Step, fed: Mapping[Sequence, int], spec: ModelSpec) -> tuple[Batch, list[slice]]:
    """The step's batch, and the slice of its results for each of `step.seqs`.

    `fed` has the index of each sequence's sample in the previous batch, for one whose token is not yet known.
    """
    tokens: list[int] = []
    result_rows: list[int] = []
    wanted: list[tuple[Sequence, int]] = []  # with the position whose logits each result takes
    spans, lengths, result_slices, tables = [], [], [], step.seqs[0].seq.tables
    ranges: list[list[tuple[int, int, int]]] = [[] for _ in tables]
    slots: list[int] = []
    for seq, start, num_tokens in step.seqs:
        first_row, first_result, end = len(tokens), len(wanted), start + num_tokens
        spans.append((first_row, num_tokens, start))
        lengths.append(max(len(seq.tokens), end))
        tokens += seq.tokens[start:end] or [-1 - fed[seq]]
        for position in _positions(seq, start, end):
            result_rows.append(first_row + position - start)
            wanted.append((seq, position))
        result_slices.append(slice(first_result, len(wanted)))
        for group, table in enumerate(seq.tables):
            ranges[group].append((len(slots), table.first, len(table.pages)))
            slots += [page.slot if page.tier == DEVICE else -1 for page in table.pages]
    sample_requests = (
        SampleRequest() if seq in step.dropped else _sample_request(seq, position, spec.vocab_size)
        for seq, position in wanted
    )
    tower = spec.tower if spec.tower and any(entry.seq.input.images for entry in step.seqs) else None
    images = list(_images(step.seqs, spans, tower.token)) if tower else []
    if tower and tower.embedded_token is not None:
        for place in (place for image in images for place in image.places):
            tokens[place] = tower.embedded_token
    batch = Batch(
        moves=list(map(PageCopy.of, step.moves)),
        tokens=tokens,
        spans=spans,
        lengths=lengths,
        ranges=ranges,
        slots=slots,
        state_slots=[[page.slot for page in entry.seq.state] for entry in step.seqs if entry.seq.state],
        spilled=list(map(spilled_pages, tables)) if step.spilled else [],
        images=images,
        has_images=bool(images),
        mrope_positions=mrope_positions(step.seqs) if tower and tower.mrope_axes else None,
        last_visible=last_visible(step.seqs) if images and spec.bidirectional_tokens else [],
        adapters=[entry.seq.input.adapter for entry in step.seqs] if spec.adapter_slots else [],
        second_texts=[entry.seq.input.second_text for entry in step.seqs] if spec.text_embedding else [],
        result_rows=result_rows,
        sample_requests=() if spec.pooler else sample_requests,
        samples_late=any(start == len(seq.tokens) and seq.input.sampling.reads_output for seq, start, _ in step.seqs),
    )
    return batch, result_slices


def joined_copies(moves: Iterable[PageCopy]) -> list[tuple[int, int, int]]:
    """Copies within the device, as runs of (first target, first source, pages) that do not overlap themselves.

    A state's pages are mostly neighbours, and on a GPU each copy is a launch.
    """
    runs: list[tuple[int, int, int]] = []
    for move in moves:
        target, source, pages = runs[-1] if runs else (0, 0, 0)
        if (move.device_slot, move.tier_slot) == (target + pages, source + pages) and pages < abs(target - source):
            runs[-1] = (target, source, pages + 1)
        else:
            runs.append((move.device_slot, move.tier_slot, 1))
    return runs


def spilled_pages(table: PageTable) -> Spilled:
    return sorted((page.tier, page.slot, n) for n, page in enumerate(table.pages, table.first) if page.tier != DEVICE)


def _images(batch: list[ScheduledSeq], spans: list[tuple[int, int, int]], token: int) -> Iterator[ImageRows]:
    for span, (seq, start, num_tokens) in enumerate(batch):
        tokens, shift = seq.tokens, spans[span][0] - start
        for image in seq.images_in(start, num_tokens):
            inside = range(max(start, image.start), min(start + num_tokens, image.stop))
            if places := [position + shift for position in inside if tokens[position] == token]:
                yield ImageRows(span, image, tokens[image.start : inside.start].count(token), places)


def _positions(seq: Sequence, start: int, end: int) -> Iterable[int]:
    """The positions that have a result: those that score or pool the prompt, then those that sample a token."""
    sampled, unreported = range(end - seq.num_sampled(end), end), seq.unreported
    return [*range(max(start, unreported.start), min(end, unreported.stop)), *sampled] if unreported else sampled


def _sample_request(seq: Sequence, position: int, vocab_size: int) -> SampleRequest:
    if position in seq.unreported:
        return SampleRequest(seq.tokens[position + 1], min(seq.input.sampling.prompt_logprobs or 0, vocab_size))
    return sample_request(seq, position + 1, vocab_size)
