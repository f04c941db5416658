"""How many tokens one sequence adds to a step, resident or spilled: a chunk of its prompt, or its drafts."""

from collections.abc import Iterable

from tonnage.scheduler.drafts import Draft
from tonnage.scheduler.queues import Queues
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import ScheduledSeq


def prefill_cap(queues: Queues) -> int:
    """The most tokens of one prompt in a step. As in vLLM, the threshold does not slow a sequence that is alone."""
    limits, seqs = queues.limits, len(queues.waiting) + len(queues.running) + len(queues.spilled)
    if limits.long_prefill_tokens and seqs > 1 and not limits.whole_prompts:
        return min(limits.long_prefill_tokens, limits.chunk_tokens)
    return limits.chunk_tokens


def fitting_tokens(queues: Queues, seq: Sequence, start: int, most: int, batch: Iterable[ScheduledSeq] = ()) -> int:
    """How many of its tokens can join this batch. They end before an image whose file the step has no room for."""
    num_tokens = min(len(seq.tokens) - start, most)
    if seq.input.images:
        num_tokens = seq.bidirectional.trimmed(start, num_tokens)
        file_bytes = sum(len(image.data) for other, *span in batch for image in other.images_in(*span))
        for image in seq.images_in(start, num_tokens):
            file_bytes += len(image.data)
            if file_bytes > queues.limits.image_bytes:
                return max(0, image.start - start)
    return num_tokens


def chunk_tokens(queues: Queues, seq: Sequence, start: int, most: int, batch: Iterable[ScheduledSeq] = ()) -> int:
    """Those of a started sequence, up to where its state is due for a snapshot."""
    num_tokens = fitting_tokens(queues, seq, start, most, batch)
    cut = queues.caches.cut(seq, start, num_tokens)
    return cut if seq.bidirectional.trimmed(start, cut) == cut else num_tokens


def add_draft(queues: Queues, seq: Sequence, draft: Draft, step_tokens: int, most: int) -> None:
    """Put up to `most` of the draft's tokens after the sequence's own."""
    if not seq.is_decoding:  # it has been preempted since the draft was made
        return
    limits = queues.limits
    most = min(most, draft.worthwhile(step_tokens, seq.spilled), seq.max_length - len(seq.tokens) - 1)
    if limits.short_tokens and not seq.is_long:
        most = min(most, limits.short_tokens - len(seq.tokens))
    most = min(most, seq.free_tokens - 1)
    spare_pages = queues.resident_room(queues.spilled) - queues.resident_pages
    seq.drafts = queues.caches.reserve_drafts(seq, max(0, most), spare_pages)
    seq.tokens.extend(draft.tokens[: seq.drafts])
