"""A scheduler in front of a pretend model, whose "keys and values" say whose tokens they were computed from.

Every move is made and every step checks all that it reads, so a page in the wrong place fails at once.
"""

import zlib
from collections import Counter

from tests.scheduler.audit import audit
from tonnage.core.jobs import Job, Sampling
from tonnage.planner.cache import PAGE_TOKENS
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.scheduler import Scheduler


def text(length, topic=0):
    """Texts of one topic begin alike, and none repeats itself."""
    return [1000 * (topic + 1) + position for position in range(length)]


def looping(position, digest):
    """A model that repeats itself, with a slip now and then."""
    return position % 6 if digest % 13 else digest % 50


def digests(tokens, before):
    """One for each token, which depends on all that came before it."""
    return [before := zlib.crc32(token.to_bytes(4), before) for token in tokens]


class Simulation:
    def __init__(self, device_pages, *, windows=(None,), model=looping, **limits):
        defaults = {"host_pages": 0, "disk_pages": 0, "chunk_tokens": 64, "max_sequences": 8}
        self.limits = Limits(windows, device_pages, **defaults | limits)
        self.scheduler = Scheduler(self.limits)
        self.live = []
        self.failed = []
        self.rows = Counter()  # computed for each request
        self.moves = []
        self._model = model
        self._memory = {}  # by (tier, slot)
        self._truth = {}  # for each request, the tokens that it must end with and their digests

    def add(self, prompt, max_tokens=1, *, scored=False, **settings):
        job = Job(prompt, max_tokens, Sampling(prompt_logprobs=0 if scored else None), **settings)
        request = self.scheduler.add(job)
        shares = self.limits.prefix_caching and not self.limits.state_pages
        tokens = list(prompt)
        marks = digests(tokens, zlib.crc32(repr(job.cache_salt if shares else request.order).encode()))
        for _ in range(max_tokens):
            tokens.append(self._model(len(tokens), marks[-1]))
            marks += digests(tokens[-1:], marks[-1])
        self._truth[request] = tokens, marks
        self.live.append(request)
        return request

    def finish(self, *requests):
        for request in requests:
            self.scheduler.finish(request)
            self.live.remove(request)
        audit(self.scheduler)

    def step(self, *, loses=lambda move: False, breaks=False, nanoseconds=lambda step: 1000):
        """`loses` picks the moves that fail. With `breaks`, the pass fails after it has begun to write."""
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        step = scheduler.schedule()
        audit(scheduler, step)
        assert step.work or not self.live or scheduler.preemptions > preemptions, "nothing can run"
        assert sum(work.rows for work in step.work) <= self.limits.chunk_tokens
        assert all(work.rows > 0 and work.request.spilled == step.spilled for work in step.work)
        assert len(step.work) == 1 or not step.spilled

        if lost := self._move(step.moves, loses):
            self._fail(scheduler.abandon(step, lost))
            return step
        drawn = {work.request: self._compute(*work) for work in step.work}
        if breaks:
            suspect = {page for request in drawn for page in request.pages() if page.tier != DEVICE}
            self._fail(dict.fromkeys([*drawn, *scheduler.abandon(step, suspect)]))
            return step
        accepted = {request: request.accept(tokens) for request, tokens in drawn.items()}
        scheduler.commit(step, nanoseconds(step))
        audit(scheduler)
        for request, tokens in drawn.items():
            if tokens:
                request.tokens.append(tokens[accepted[request]])
            assert request.tokens.tolist() == self._truth[request][0][: len(request.tokens)]
            if len(request.tokens) == request.max_length and (tokens or request.computed == request.max_length):
                assert not request.unscored
                self.finish(request)
        return step

    def run(self, **faults):
        """To the end. Returns the steps."""
        steps, most = [], 3 * sum(request.max_length for request in self.live)
        while self.live:
            steps.append(self.step(**faults))
            assert len(steps) <= most, "it goes round in circles"
        assert not any(tier.held for tier in self.scheduler.store.tiers)
        return steps

    def _fail(self, requests):
        self.failed += requests
        self.finish(*requests)

    def _move(self, moves, loses):
        lost = set()
        for move in moves:
            device, lower = (DEVICE, move.device_slot), (move.tier, move.tier_slot)
            source, target = (lower, device) if move.inward else (device, lower)
            self._memory[target] = list(self._memory[source])
            if loses(move):
                self._memory[target] = []
                lost.add(move.page)
        self.moves += moves
        return lost

    def _compute(self, request, start, rows):
        """Returns the tokens drawn: one for each draft, and one more."""
        end, marks = start + rows, self._truth[request][1]
        assert start == request.computed and end <= len(request.tokens) <= request.max_length
        marks = marks[:start] + digests(request.tokens[start:end], marks[start - 1]) if start else marks[:end]
        self.rows[request] += rows

        for index, page in enumerate(request.state):
            assert not start or self._memory[page.tier, page.slot] == [index, marks[start - 1]]
            self._memory[page.tier, page.slot] = [index, marks[-1]]
        for group, (window, table) in enumerate(zip(self.limits.windows, request.tables, strict=True)):
            assert table.first * PAGE_TOKENS <= (max(0, start - window + 1) if window else 0)
            for number, page in enumerate(table.pages, table.first):
                first = number * PAGE_TOKENS
                wanted = [group, *marks[first : first + PAGE_TOKENS]]
                if first < start:
                    known = 1 + min(start - first, PAGE_TOKENS)
                    assert self._memory[page.tier, page.slot][:known] == wanted[:known]
                if first + PAGE_TOKENS > start:
                    assert page.tier == DEVICE and page.holders == 1 and page.key is None
                    self._memory[page.tier, page.slot] = wanted

        if request.unscored:
            assert start <= request.unscored.start, "the cache stood in for a position whose logits are wanted"
            request.unscored = request.unscored[max(0, end - request.unscored.start) :]
        if end < len(request.tokens) or not request.job.max_tokens:
            return []
        return [self._model(length, marks[length - 1]) for length in range(end - request.drafts, end + 1)]
