"""A scheduler in front of a pretend model, whose "keys and values" say whose tokens they were computed from.

Its "state" is a digest of every token that it has taken in, drafts too, so one that is stale or not wound back differs.
Every move is made and every step checks all that it reads, so a page in the wrong place fails at once.
"""

import zlib
from collections import Counter, deque

from tests.scheduler.audit import audit
from tonnage.core.sequences import Sampling, SequenceInput, TokenLogprobs
from tonnage.engine.loop.proposers import NgramProposer
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.scheduler import Scheduler
from tonnage.scheduler.step import Step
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
    def __init__(self, device_pages, *, windows=(None,), model=looping, speculation=None, proposer=None, **limits):
        defaults = {"host_pages": 0, "disk_pages": 0, "chunk_tokens": 64, "max_sequences": 8}
        self._proposer = NgramProposer(speculation) if speculation else proposer
        self.limits = Limits(windows, device_pages, speculative=bool(self._proposer), **defaults | limits)
        self.scheduler = Scheduler(self.limits)
        self.queues = self.scheduler.queues
        self.live = []
        self.failed = []
        self.computed = Counter()  # computed for each sequence
        self.moves = []
        self.most_open = 0
        self._model = model
        self._outcomes = deque()  # of the open steps, which run as soon as they open
        self._memory = {}  # by (tier, slot)
        self._reported = {}  # for each sequence, its prompt and the tokens of its outputs
        self._truth = {}  # for each sequence, the tokens that it must end with and their digests

    def add(self, prompt, max_tokens=1, *, scored=False, penalty=0.0, **settings):
        sampling = Sampling(prompt_logprobs=0 if scored else None, presence_penalty=penalty)
        seq_input = SequenceInput(prompt, max_tokens, sampling, **settings)
        seq = self.scheduler.add(seq_input)
        shares = self.limits.prefix_caching
        tokens = list(prompt)
        marks = digests(
            tokens, zlib.crc32(repr((seq_input.cache_salt, seq_input.adapter) if shares else seq.order).encode())
        )
        for _ in range(max_tokens):
            tokens.append(self._model(len(tokens), marks[-1]))
            marks += digests(tokens[-1:], marks[-1])
        self._truth[seq], self._reported[seq] = (tokens, marks), list(prompt)
        self.live.append(seq)
        return seq

    def finish(self, *seqs):
        for seq in seqs:
            self.scheduler.finish(seq)
            self.live.remove(seq)
        audit(self.queues)

    def step(self, *, loses=lambda move: False, breaks=False, nanoseconds=lambda step: 1000):
        """Opens all the steps that it can, and ends the oldest, which it returns.

        `loses` picks the moves that fail. With `breaks`, the passes fail, and leave garbage in what they write.
        """
        scheduler, preemptions = self.scheduler, self.queues.preemptions
        while step := scheduler.schedule(self._drafts()):
            audit(self.queues)
            assert 0 < sum(entry.num_tokens for entry in step.seqs) <= self.limits.chunk_tokens
            assert all(entry.num_tokens > 0 and entry.seq.spilled == step.spilled for entry in step.seqs)
            assert len(step.seqs) == 1 or not step.spilled
            assert len({entry.seq.input.adapter for entry in step.seqs} - {None}) <= self.limits.adapter_slots
            lost = self._move(step.moves, loses)
            self._outcomes.append((lost, breaks, {entry.seq: self._compute(*entry, breaks) for entry in step.seqs}))
        self.most_open = max(self.most_open, len(self.queues.open))
        if not self.queues.open:
            assert not self.live or self.queues.preemptions > preemptions, "nothing can run"
            return Step([], [])
        step = self.queues.open[0]
        self._end(step, *self._outcomes.popleft(), nanoseconds(step))
        return step

    def _drafts(self):
        return self._proposer.propose(self.scheduler.draft_candidates()) if self._proposer else {}

    def _end(self, step, lost, broken, sampled, elapsed_ns):
        scheduler = self.scheduler
        failed = [entry.seq for entry in step.live_seqs] if broken else []
        suspect = {page for seq in failed for page in seq.pages() if page.tier != DEVICE}
        self._fail(dict.fromkeys([*failed, *scheduler.lose_pages(lost | suspect)]))
        live = step.live_seqs
        assert all(sampled[entry.seq] is not GARBAGE for entry in live), "a result rests on a lost page"
        results = {}
        for seq, start, num_tokens in live:
            assert not seq.unreported or start <= seq.unreported.start, "the cache stood in for wanted logits"
            scored = [seq.tokens[at + 1] for at in range(start, start + num_tokens) if at in seq.unreported]
            results[seq] = [TokenLogprobs(token, 0.0, 1, [], []) for token in scored + sampled[seq]]
        outputs = scheduler.commit([results.get(entry.seq, []) for entry in step.seqs], elapsed_ns)
        for seq, _, _ in live:
            own = [output for output in outputs if output.seq_id == seq.input.seq_id]
            self._reported[seq] += [output.token for output in own if output.token is not None]
            assert seq.tokens.tolist() == self._reported[seq] == self._truth[seq][0][: len(seq.tokens)]
            if own[-1].finish_reason:
                assert len(seq.tokens) == seq.max_length and not seq.unreported
                self.live.remove(seq)
        audit(self.queues)

    def run(self, **faults):
        """To the end. Returns the steps."""
        steps, most = [], self.limits.open_steps + 3 * sum(seq.max_length for seq in self.live)
        while self.live or self.queues.open:
            steps.append(self.step(**faults))
            assert len(steps) <= most, "it goes round in circles"
        assert not any(tier.held for tier in self.queues.pool.tiers)
        return steps

    def _fail(self, seqs):
        self.failed += seqs
        self.finish(*seqs)

    def _move(self, moves, loses):
        lost = set()
        for move in moves:
            device, lower = (DEVICE, move.device_slot), (move.tier, move.tier_slot)
            source, target = (lower, device) if move.inward else (device, lower)
            self._memory[target] = self._memory[source]
            if move.tier != DEVICE and loses(move):
                self._memory[target] = GARBAGE
                lost.add(move.page)
        self.moves += moves
        return lost

    def _compute(self, seq, start, num_tokens, breaks):
        """Returns the tokens drawn: one for each draft, and one more. Garbage that it reads spreads to all it gives."""
        end, (truth, marks), tokens = start + num_tokens, self._truth[seq], seq.tokens.tolist()
        if end > len(tokens):
            assert self.limits.feeds_tokens
            assert seq in self._outcomes[-1][2] and (start, num_tokens) == (len(tokens), 1)
            tokens.append(truth[start])
        assert end <= len(tokens) <= seq.max_length - bool(seq.input.max_tokens)
        marks = marks[:start] + digests(tokens[start:end], marks[start - 1]) if start else marks[:end]
        assert not any(first < end < stop for image in seq.input.images for first, stop in image.bidirectional)
        self.computed[seq] += num_tokens

        reads, writes = [], {}
        for index, page in enumerate(seq.state):
            reads += [(page, [index, marks[start - 1]])] if start else []
            writes[page] = [index, marks[-1]]
        for group, (window, table) in enumerate(zip(self.limits.windows, seq.tables, strict=True)):
            first_seen = max(0, start - window + 1) if window else 0
            assert table.first * PAGE_TOKENS <= first_seen
            for number, page in enumerate(table.pages, table.first):
                first = number * PAGE_TOKENS
                wanted = [group, *marks[first : first + PAGE_TOKENS]]
                if first < start and first + PAGE_TOKENS > first_seen:
                    reads.append((page, wanted[: 1 + start - first]))
                if first + PAGE_TOKENS > start:
                    assert page.tier == DEVICE and page.ref_count == 1 and page.key is None
                    writes[page] = wanted
        for page, wanted in reads:
            held = self._memory[page.tier, page.slot]
            assert held is GARBAGE or held[: len(wanted)] == wanted
            breaks |= held is GARBAGE
        self._memory |= {(page.tier, page.slot): GARBAGE if breaks else wanted for page, wanted in writes.items()}

        if breaks:
            return GARBAGE
        if end < len(tokens) or not seq.input.max_tokens:
            return []
        return [self._model(length, marks[length - 1]) for length in range(end - seq.drafts, end + 1)]
