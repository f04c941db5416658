"""A scheduler in front of a pretend model, whose "keys and values" say whose tokens they were computed from.

Every move is made and every step checks all that it reads, so a page in the wrong place fails at once.
"""

import zlib
from collections import Counter, deque

from tests.scheduler.audit import audit
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.scheduler import Scheduler, Step
from tonnage.spec.kv_layout import PAGE_TOKENS

GARBAGE = object()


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
        self.most_open = 0
        self._model = model
        self._outcomes = deque()  # of the open steps, which run as soon as they open
        self._memory = {}  # by (tier, slot)
        self._truth = {}  # for each request, the tokens that it must end with and their digests

    def add(self, prompt, max_tokens=1, *, scored=False, penalty=0.0, **settings):
        sampling = Sampling(prompt_logprobs=0 if scored else None, presence_penalty=penalty)
        job = SequenceInput(prompt, max_tokens, sampling, **settings)
        request = self.scheduler.add(job)
        shares = self.limits.prefix_caching and not self.limits.state_pages
        tokens = list(prompt)
        marks = digests(tokens, zlib.crc32(repr((job.cache_salt, job.adapter) if shares else request.order).encode()))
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
        """Opens all the steps that it can, and ends the oldest, which it returns.

        `loses` picks the moves that fail. With `breaks`, the passes fail, and leave garbage in what they write.
        """
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        while step := scheduler.schedule():
            audit(scheduler)
            assert 0 < sum(work.rows for work in step.work) <= self.limits.chunk_tokens
            assert all(work.rows > 0 and work.request.spilled == step.spilled for work in step.work)
            assert len(step.work) == 1 or not step.spilled
            assert len({work.request.job.adapter for work in step.work} - {None}) <= self.limits.adapter_slots
            lost = self._move(step.moves, loses)
            self._outcomes.append((lost, breaks, {work.request: self._compute(*work, breaks) for work in step.work}))
        self.most_open = max(self.most_open, len(scheduler.open))
        if not scheduler.open:
            assert not self.live or scheduler.preemptions > preemptions, "nothing can run"
            return Step([], [])
        step = scheduler.open[0]
        self._end(step, *self._outcomes.popleft(), nanoseconds(step))
        return step

    def _end(self, step, lost, broken, drawn, elapsed_ns):
        scheduler = self.scheduler
        failed = [work.request for work in step.live_work] if broken else []
        suspect = {page for request in failed for page in request.pages() if page.tier != DEVICE}
        self._fail(dict.fromkeys([*failed, *scheduler.lose(lost | suspect)]))
        live = step.live_work
        assert all(drawn[work.request] is not GARBAGE for work in live), "a result rests on a lost page"
        accepted = {request: request.accept(drawn[request]) for request, _, _ in live}
        scheduler.commit(elapsed_ns)
        for request, start, rows in live:
            if request.unreported:
                assert start <= request.unreported.start, "the cache stood in for a position whose logits are wanted"
                request.unreported = request.unreported[max(0, start + rows - request.unreported.start) :]
            if tokens := drawn[request]:
                request.tokens.append(tokens[accepted[request]])
            assert request.tokens.tolist() == self._truth[request][0][: len(request.tokens)]
            if len(request.tokens) == request.max_length and (tokens or request.computed == request.max_length):
                assert not request.unreported
                self.finish(request)
        audit(scheduler)

    def run(self, **faults):
        """To the end. Returns the steps."""
        steps, most = [], self.limits.open_steps + 3 * sum(request.max_length for request in self.live)
        while self.live or self.scheduler.open:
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
            self._memory[target] = self._memory[source]
            if loses(move):
                self._memory[target] = GARBAGE
                lost.add(move.page)
        self.moves += moves
        return lost

    def _compute(self, request, start, rows, breaks):
        """Returns the tokens drawn: one for each draft, and one more. Garbage that it reads spreads to all it gives."""
        end, (truth, marks), tokens = start + rows, self._truth[request], request.tokens.tolist()
        if end > len(tokens):
            assert self.limits.feeds and not request.job.sampling.reads_output
            assert request in self._outcomes[-1][2] and (start, rows) == (len(tokens), 1)
            tokens.append(truth[start])
        assert end <= len(tokens) <= request.max_length - bool(request.job.max_tokens)
        marks = marks[:start] + digests(tokens[start:end], marks[start - 1]) if start else marks[:end]
        self.rows[request] += rows

        reads, writes = [], {}
        for index, page in enumerate(request.state):
            reads += [(page, [index, marks[start - 1]])] if start else []
            writes[page] = [index, marks[-1]]
        for group, (window, table) in enumerate(zip(self.limits.windows, request.tables, strict=True)):
            first_seen = max(0, start - window + 1) if window else 0
            assert table.first * PAGE_TOKENS <= first_seen
            for number, page in enumerate(table.pages, table.first):
                first = number * PAGE_TOKENS
                wanted = [group, *marks[first : first + PAGE_TOKENS]]
                if first < start and first + PAGE_TOKENS > first_seen:
                    reads.append((page, wanted[: 1 + start - first]))
                if first + PAGE_TOKENS > start:
                    assert page.tier == DEVICE and page.holders == 1 and page.key is None
                    writes[page] = wanted
        for page, wanted in reads:
            held = self._memory[page.tier, page.slot]
            assert held is GARBAGE or held[: len(wanted)] == wanted
            breaks |= held is GARBAGE
        self._memory |= {(page.tier, page.slot): GARBAGE if breaks else wanted for page, wanted in writes.items()}

        if breaks:
            return GARBAGE
        if end < len(tokens) or not request.job.max_tokens:
            return []
        return [self._model(length, marks[length - 1]) for length in range(end - request.drafts, end + 1)]
