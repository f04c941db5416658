"""Decides what each step computes.

A request that fits in the pool is resident: those run together, and when the pool is full the last to arrive is
preempted. A longer one is spilled, and runs in steps of its own. It is admitted only when the tiers can hold all that
it may grow to, so it is never preempted and always finishes.

Several steps can be open. Every rank takes them in order, so a later step may move or reuse any page of an earlier one.
What a step computed is shared only once it is committed, so a request can leave at any time: its open work is dropped.
"""

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tonnage.core.sequences import SequenceInput
from tonnage.core.sizes import ceil_div
from tonnage.scheduler.budget import TokenBudget
from tonnage.scheduler.kv_cache_manager import KVCacheManager
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.ngram import NgramProposer
from tonnage.scheduler.pages import DEVICE, Move, Page, PagePool
from tonnage.scheduler.sequence import PageTable, Request
from tonnage.spec.kv_layout import PAGE_TOKENS

# Device pages, in each group, that resident requests leave free for the step of a spilled one.
_WORKING_PAGES = 3
# A spilled request's chunk while others run, so that their tokens keep flowing.
_POLITE_CHUNK_TOKENS = 64
# Pages that a spilled request takes back to the device in one step, when the others have left it room.
_RECALL_PAGES = 16
# Waiting prompts that a step passes over in search of a short one. Each has its pages hashed.
_LOOKAHEAD = 256

_by_order = attrgetter("order")


class ScheduledSeq(NamedTuple):
    request: Request
    start: int
    rows: int  # with the request's drafts, or the token that the step before this one draws


@dataclass
class Step:
    work: list[ScheduledSeq]
    moves: list[Move]
    spilled: bool = False
    dropped: set[Request] = field(default_factory=set)  # they have finished or been preempted since it opened

    @property
    def live_work(self) -> list[ScheduledSeq]:
        return [work for work in self.work if work.request not in self.dropped] if self.dropped else self.work


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.store = PagePool(limits.device_pages, limits.host_pages, limits.disk_pages)
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.spilled: deque[Request] = deque()
        self.open: deque[Step] = deque()  # oldest first
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self._tables = KVCacheManager(self.store, limits)
        # A state cannot be wound back past a rejected draft.
        self._drafter = NgramProposer(limits.speculation) if limits.speculation and not limits.state_pages else None
        self._arrivals = itertools.count()
        # Resident steps earn the time that a spilled step spends, in advance.
        self._earned_ns = 0
        self._spilled_step_ns = 1

    def add(self, job: SequenceInput) -> Request:
        arrival = next(self._arrivals)
        # With caching off, a salt of its own lets a request find only the pages that it left when it was preempted.
        salt = repr(job.cache_salt if self.limits.prefix_caching else arrival).encode()
        request = Request(job, arrival, salt)
        self._enqueue(request)
        return request

    def finish(self, request: Request, *, cache: bool = True) -> None:
        """Without `cache`, the pages that it alone holds leave the prefix cache."""
        if request.tables:
            (self.spilled if request.spilled else self.running).remove(request)
        else:
            self._dequeue(request)
        self._detach(request, cache=cache and self._tables.caching)

    def schedule(self) -> Step | None:
        """Opens a step, unless an open one must end first. Read its requests' tables before calling anything else."""
        if self.open and not self._may_run_ahead():
            return None
        for request in (*self.running, *self.spilled) if self.limits.short_tokens else ():
            if self._has_grown_long(request):
                self.finish(request)
                self._enqueue(request)
        self._admit_spilled()
        step = self._next_step()
        if step:
            self.open.append(step)
        return step

    def lose(self, pages: Collection[Page]) -> list[Request]:
        """These pages hold garbage. Returns the requests that cannot go on, which the caller must finish.

        A resident request computes its lost pages again. A spilled one would only lose them again.
        """
        for page in pages:
            self.store.forget(page)
        harmed = [r for r in (*self.running, *self.spilled) if any(page in pages for page in r.pages())]
        failed = [request for request in harmed if request.spilled]
        for request in harmed:
            if not request.spilled:
                self._preempt(request)
        return failed

    def commit(self, elapsed_ns: int) -> None:
        """Close the oldest step. Drafts that have not been accepted by now are dropped."""
        step = self.open.popleft()
        for request, _, rows in step.live_work:
            self._tables.advance(request, rows - request.drafts)
        if step.spilled:
            had_earned = self._earned_ns >= self._spilled_step_ns  # or else it ran because no other could
            self._earned_ns = min(0, self._earned_ns - elapsed_ns) if had_earned else 0
            self._spilled_step_ns = max(1, elapsed_ns)
        elif self.spilled:
            self._earned_ns += elapsed_ns
        else:
            self._earned_ns, self._spilled_step_ns = 0, 1

    def _may_run_ahead(self) -> bool:
        """A single stage leaves no request out to get ahead: two half batches take twice as long as a whole one."""
        if len(self.open) == self.limits.open_steps:
            return False
        return self.limits.stages > 1 or all(self._is_fed(r) for r in self.running if r.awaits_token)

    def _is_fed(self, request: Request) -> bool:
        """Whether its next step can do without the host knowing the token that it awaits."""
        limits = self.limits
        turns_long = len(request.tokens) == limits.short_tokens
        return limits.feeds and not (self._drafter or request.job.sampling.reads_output or turns_long)

    def _next_step(self) -> Step | None:
        if self.spilled and self._has_earned_a_turn() and (step := self._spilled_step()):
            return step
        if work := self._resident_work(self._room(self.spilled)):
            return Step(work, self.store.take_moves())
        return None if self.running else self._spilled_step()

    def _has_earned_a_turn(self) -> bool:
        return self._earned_ns >= self._spilled_step_ns * (1 + sum(step.spilled for step in self.open))

    def _room(self, spilled: Collection[Request]) -> int:
        """The device pages that these spilled requests leave to resident ones. One page stays free, to exchange two."""
        limits = self.limits
        if not spilled:
            return limits.device_pages
        most = sum(self._tables.pages_for(request.max_length) for request in spilled)
        working = _WORKING_PAGES * len(limits.windows) + limits.state_pages * len(spilled)
        return limits.device_pages - max(working, most + 1 - limits.host_pages - limits.disk_pages)

    @property
    def _resident_pages(self) -> int:
        return self.store.pinned - self.limits.state_pages * len(self.spilled)

    def _has_seat(self) -> bool:
        return len(self.running) + len(self.spilled) < self.limits.max_sequences

    def _has_slot(self, request: Request) -> bool:
        if not (adapter := request.job.adapter):
            return True
        in_use = {other.job.adapter for other in (*self.running, *self.spilled)} - {None}
        return adapter in in_use or len(in_use) < self.limits.adapter_slots

    def _admit_spilled(self) -> None:
        """Only from the head of the queue: the room that it takes must not starve an earlier request."""
        if not self.waiting or not self._has_seat():
            return
        request, room = self.waiting[0], self._room(self.spilled)
        if request.pages_needed <= room or not self._has_slot(request):
            return
        room_after = self._room([*self.spilled, request])
        if self.spilled and room_after < room:  # a second one may join only if the others keep what they have
            return
        prefix = self._tables.find_prefix(request)
        if self._awaits_prefix(request, prefix, (*self.running, *self.spilled)):
            return
        while self._resident_pages > room_after:
            self._preempt(self.running[-1])
        self._start(request, prefix, spilled=True)
        self.spilled.append(request)

    def _resident_work(self, room: int) -> list[ScheduledSeq]:
        work: list[ScheduledSeq] = []
        preemptions, index = self.preemptions, 0
        # Decoding requests are dealt out among the stages, unless spilled steps take every other turn.
        seats = ceil_div(len(self.running), 1 if self.spilled else self.limits.stages)
        decoders = set(filter(self._decodes_next, self.running))
        decodes = min(seats, len(decoders))
        budget = TokenBudget(self.limits.chunk_tokens - decodes, self._prefill_cap())
        while index < len(self.running):
            request = self.running[index]
            decoding = request in decoders
            rows = int(decodes > 0) if decoding else budget.offer(request, request.scheduled)
            if request.job.images and request.unscheduled:
                rows = self._chunk(request, request.scheduled, rows, work)
            if rows:
                missing = self._tables.missing(request, rows)
                if missing and self._resident_pages + missing > room:
                    if request.scheduled > request.computed:  # when its step ends, it may finish, or free some pages
                        return work
                    self._preempt(self.running[-1])
                    continue
                work.append(ScheduledSeq(request, request.scheduled, rows))
                self._tables.grow(request, rows)
                if decoding:
                    decodes -= 1
                else:
                    budget.spend(request, work[-1].start, rows)
            index += 1
        if self.waiting and self.preemptions == preemptions:
            self._admit_resident(work, budget, room)
        self._extend_cut_prompt(work, budget, room)
        if self._drafter:
            self._draft_resident(work, room)
        return work

    def _decodes_next(self, request: Request) -> bool:
        return request.unscheduled == 1 or (request.awaits_token and self._is_fed(request))

    def _prefill_cap(self) -> int:
        """The most tokens of one prompt in a step. As in vLLM, the threshold does not slow a request that is alone."""
        limits, requests = self.limits, len(self.waiting) + len(self.running) + len(self.spilled)
        if limits.long_prefill_tokens and requests > 1 and not limits.whole_prompts:
            return min(limits.long_prefill_tokens, limits.chunk_tokens)
        return limits.chunk_tokens

    def _extend_cut_prompt(self, work: list[ScheduledSeq], budget: TokenBudget, room: int) -> None:
        """The last prompt that was cut takes back the tokens that later ones have not used."""
        for index, (request, start, rows) in enumerate(work if budget.left else ()):
            if request is budget.last_cut:
                most = min(rows + budget.left, budget.cap, self._reach(request, room) - start)
                total = self._chunk(request, start, most, work[:index] + work[index + 1 :])
                self._tables.grow(request, total - rows)
                work[index] = ScheduledSeq(request, start, total)

    def _reach(self, request: Request, room: int) -> int:
        """The length to which it can grow without preempting another."""
        spare_pages = max(0, room - self._resident_pages)
        return (request.tables[0].end + spare_pages // len(request.tables)) * PAGE_TOKENS

    def _chunk(self, request: Request, start: int, most: int, work: Sequence[ScheduledSeq] = ()) -> int:
        """How many of its tokens can join this work. They end before an image whose file the step has no room for."""
        rows = min(len(request.tokens) - start, most)
        if request.job.images:
            file_bytes = sum(len(image.data) for other, *span in work for image in other.images_in(*span))
            for image in request.images_in(start, rows):
                if (file_bytes := file_bytes + len(image.data)) > self.limits.image_bytes:
                    return max(0, image.start - start)
        return rows

    def _draft_resident(self, work: list[ScheduledSeq], room: int) -> None:
        """Drafts take only the rows and pages that real tokens have left."""
        step_rows = sum(item.rows for item in work)
        for index, (request, start, rows) in enumerate(work):
            most = min(self.limits.chunk_tokens - step_rows, self._reach(request, room) - start - rows)
            if drafts := self._draft(request, step_rows, most):
                self._tables.grow(request, drafts)
                work[index] = ScheduledSeq(request, start, rows + drafts)
                step_rows += drafts

    def _draft(self, request: Request, step_rows: int, most: int) -> int:
        """Put guesses after the tokens of a request that is decoding. Returns how many."""
        if self._drafter and len(request.job.prompt) <= request.computed == len(request.tokens) - 1:
            if self.limits.short_tokens and not request.is_long:
                most = min(most, self.limits.short_tokens - len(request.tokens))
            drafts = self._drafter.guess(request, step_rows)[:most]
            request.tokens.extend(drafts)
            request.drafts = len(drafts)
        return request.drafts

    def _admit_resident(self, work: list[ScheduledSeq], budget: TokenBudget, room: int) -> None:
        passed = 0  # requests that wait for a slot, for their turn to spill, or for a prompt that is under way
        lookahead = _LOOKAHEAD
        promised = sum(request.pages_to_come for request in self.running)
        slot_is_awaited = False  # then no later request may keep one in use
        while passed < len(self.waiting) and budget.left and lookahead and self._has_seat():
            request = self.waiting[passed]
            slot_is_awaited = slot_is_awaited or not self._has_slot(request)
            if request.pages_needed > room or (slot_is_awaited and request.job.adapter):
                passed += 1
                continue
            if self.limits.whole_prompts and len(request.tokens) > budget.left:
                return
            is_short_enough = self._tables.may_have_prefix(request, len(request.tokens) - budget.longest(request))
            prefix = self._tables.find_prefix(request) if is_short_enough else []
            start = prefix[0].end * PAGE_TOKENS if prefix else 0
            if not prefix or not budget.offer(request, start) or self._awaits_prefix(request, prefix, self.running):
                passed, lookahead = passed + 1, lookahead - 1
                continue
            shared = sum(page.pins > 0 for table in prefix for page in table.pages)
            # Some pages stay free for the running requests to grow into, or the newcomer would soon be preempted.
            headroom = min(len(self.running) * len(prefix), room // 16)
            if self._resident_pages + promised + request.pages_needed - shared + headroom > room:
                return
            if not (rows := self._chunk(request, start, budget.offer(request, start), work)):
                return
            self._start(request, prefix, spilled=False)
            insort(self.running, request, key=_by_order)
            self._tables.grow(request, rows)
            work.append(ScheduledSeq(request, start, rows))
            budget.spend(request, start, rows)
            promised += request.pages_to_come

    def _awaits_prefix(self, request: Request, prefix: list[PageTable], others: Iterable[Request]) -> bool:
        """Whether one of the others is about to compute the request's next page, so that waiting saves the work."""
        page = prefix[0].end
        if not self._tables.caching or page >= request.reusable_pages:
            return False
        return any(
            other.computed // PAGE_TOKENS <= page < (len(other.tokens) - other.drafts) // PAGE_TOKENS
            and other.job.priority <= request.job.priority
            and other.key(0, page) == request.key(0, page)
            for other in others
        )

    def _spilled_step(self) -> Step | None:
        request, store = next(filter(self._can_go_on, self.spilled), None), self.store
        if request is None:
            return None
        self.spilled.remove(request)
        self.spilled.append(request)
        start = request.scheduled
        writable = (self.limits.device_pages - store.pinned) // len(request.tables) * PAGE_TOKENS - start % PAGE_TOKENS
        chunk = min(self._prefill_cap(), _POLITE_CHUNK_TOKENS) if self.running else self._prefill_cap()
        decoding = start == len(request.tokens) - 1
        self._draft(request, 1, min(chunk, writable) - 1)
        rows = self._chunk(request, start, min(chunk, writable))
        pinned = [page for table in request.tables for page in table.pages[start // PAGE_TOKENS - table.first :]]
        store.pin(pinned)
        pinned += self._tables.grow(request, rows)
        spare = store.device.capacity - store.device.held - len(request.tables)
        if decoding and spare > 0 and not self.running:
            recalled = [page for page in request.pages() if page.tier != DEVICE][-min(spare, _RECALL_PAGES) :]
            store.pin(recalled)
            pinned += recalled
        store.unpin(pinned)  # only a later step can move them
        return Step([ScheduledSeq(request, start, rows)], store.take_moves(), spilled=True)

    def _can_go_on(self, request: Request) -> bool:
        """Windows let go of pages when a step ends, so a spilled request may have to wait to stay within its room."""
        if request.scheduled == request.computed:
            return True
        rows = min(len(request.tokens) - request.scheduled, self.limits.chunk_tokens)
        pages = len(request.state) + len(request.pages()) + self._tables.missing(request, rows)
        return rows > 0 and pages <= self._tables.pages_for(request.max_length)

    def _start(self, request: Request, prefix: list[PageTable], *, spilled: bool) -> None:
        self._dequeue(request)
        self._tables.attach(request, prefix, spilled=spilled)
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.queried_tokens += len(request.tokens)
            self.hit_tokens += request.computed
        request.cached_tokens = min(request.cached_tokens, request.computed)

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        self._detach(request, cache=True)
        self._enqueue(request)
        self.preemptions += 1

    def _detach(self, request: Request, *, cache: bool) -> None:
        for step in self.open:
            step.dropped.add(request)
        self._tables.detach(request, cache=cache)

    def _has_grown_long(self, request: Request) -> bool:
        return not request.is_long and 0 < self.limits.short_tokens < len(request.tokens)

    def _enqueue(self, request: Request) -> None:
        if self._has_grown_long(request):
            request.become_long()
        request.pages_needed = self._tables.pages_for(len(request.tokens))
        insort(self.waiting, request, key=_by_order)

    def _dequeue(self, request: Request) -> None:
        del self.waiting[bisect_left(self.waiting, request.order, key=_by_order)]
