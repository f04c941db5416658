"""One sequence as the scheduler sees it: its tokens, how many of them are computed, and its page tables."""

import sys
from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

from tonnage.core.sequences import PlacedImage, SequenceInput
from tonnage.scheduler.bidirectional import BidirectionalRanges
from tonnage.scheduler.pages import Page
from tonnage.scheduler.stop_checker import StopChecker
from tonnage.spec.kv_layout import PAGE_TOKENS


def first_page_needed(window: int | None, computed_tokens: int) -> int:
    """The first page inside a sliding window, from the start of the last page, where a preempted sequence resumes."""
    if window is None:
        return 0
    return max(0, computed_tokens // PAGE_TOKENS * PAGE_TOKENS - window + 1) // PAGE_TOKENS


@dataclass(slots=True)
class PageTable:
    """A sequence's block table for one group of layers: its pages, from page number `first` on."""

    first: int = 0
    pages: list[Page] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class Sequence:
    """The scheduler's record of one sequence (vLLM's `Request`). Only the scheduler's package writes to it."""

    def __init__(self, seq_input: SequenceInput, arrival: int, salt: bytes, stop_checker: StopChecker) -> None:
        self.input = seq_input
        self.stop_checker = stop_checker
        self.order = (seq_input.priority, arrival)
        self.tokens = array("i", seq_input.prompt)
        self.bidirectional = BidirectionalRanges(seq_input.images)
        self.drafts = 0  # while a step is open, this many of the last tokens are speculative
        self.computed = 0  # tokens whose keys and values are in the tables
        self.scheduled = 0  # those, and the ones that open steps are computing
        self.cached_tokens: int | None = None  # of the prompt: those that it has never had to compute
        # Prompt positions whose logits or states must still be reported; the cache cannot stand in for them.
        self.unreported = _reported_positions(seq_input)
        self.tables: list[PageTable] = []  # empty while it waits
        self.state: list[Page] = []  # of its recurrent state; on the device for as long as it has tables
        self.spilled = False
        self.pages_needed = 0  # to run from the device, as of when it last joined the queue
        self.is_long = False  # see Limits.short_tokens
        adapter_digest = seq_input.adapter.digest if seq_input.adapter else b""
        self._digests = [blake2b(salt, digest_size=16, key=adapter_digest).digest()]

    @property
    def max_length(self) -> int:
        return len(self.input.prompt) + self.input.max_tokens

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from the prefix cache. The last token is always computed, for its logits."""
        return (self.unreported.start if self.unreported else len(self.tokens) - 1) // PAGE_TOKENS

    @property
    def awaits_token(self) -> bool:
        """Whether an open step samples a token for it, which may not be its last."""
        return self.scheduled == len(self.tokens) and len(self.tokens) - self.drafts + 1 < self.max_length

    @property
    def is_decoding(self) -> bool:
        """Whether it has generated a token, and only its latest is left to compute."""
        return len(self.input.prompt) <= self.computed == len(self.tokens) - 1

    @property
    def free_tokens(self) -> int:
        """How many of its next tokens are sure not to be forced by a thinking budget."""
        budget = self.stop_checker.budget
        return budget.free_tokens if budget else sys.maxsize

    @property
    def unscheduled(self) -> int:
        """Its known tokens that no step has taken yet."""
        return max(0, len(self.tokens) - self.scheduled)

    @property
    def pages_to_come(self) -> int:
        """The pages that the rest of its prefill will take."""
        if self.unscheduled <= 1:
            return 0
        return max(0, self.pages_needed - len(self.state) - sum(len(table.pages) for table in self.tables))

    def num_sampled(self, end: int) -> int:
        """How many tokens a step that ends at this position samples: one for each draft, and one more."""
        return self.drafts + 1 if end >= len(self.tokens) and self.input.max_tokens else 0

    def pages(self) -> list[Page]:
        return [page for table in self.tables for page in table.pages]

    def images_in(self, start: int, num_tokens: int) -> list[PlacedImage]:
        return [image for image in self.input.images if max(start, image.start) < min(start + num_tokens, image.stop)]

    def accept_drafts(self, sampled: list[int]) -> int:
        """Verify the drafts: those before the first that differs from its sampled token become real. Counts them."""
        accepted = 0
        while self.drafts and self.tokens[-self.drafts] == sampled[accepted]:
            self.drafts -= 1
            accepted += 1
        return accepted

    def drop_drafts(self) -> None:
        del self.tokens[len(self.tokens) - self.drafts :]
        self.scheduled, self.drafts = self.scheduled - self.drafts, 0

    def become_long(self) -> None:
        """Its pages will differ from those of a short sequence with the same tokens."""
        self.is_long, self._digests = True, [blake2b(self._digests[0], digest_size=16, person=b"long").digest()]

    def page_hash(self, group: int, number: int) -> bytes:
        """A full page's prefix hash: of the salt, the adapter, and all the tokens and images up to its end."""
        while len(self._digests) <= number + 1:
            start = (len(self._digests) - 1) * PAGE_TOKENS
            content = self._digests[-1] + self.tokens[start : start + PAGE_TOKENS].tobytes()
            for image in self.input.images:
                if start <= image.start < start + PAGE_TOKENS:
                    content += (image.start - start).to_bytes() + image.digest
            self._digests.append(blake2b(content, digest_size=16).digest())
        return self._digests[number + 1] + group.to_bytes(2)


def _reported_positions(seq_input: SequenceInput) -> range:
    prompt = range(len(seq_input.prompt))
    if seq_input.pooling:
        pooled = prompt[seq_input.pool_from :]
        return {"first": pooled[:1], "last": pooled[-1:]}.get(seq_input.pooling, pooled)
    return prompt[:-1] if seq_input.sampling.prompt_logprobs is not None else range(0)
