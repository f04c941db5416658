"""A request's page tables over its life: filled from the prefix cache, grown, advanced and let go.

A resident request pins every page that it holds. A spilled one pins only the pages that a step writes, for that step.
Both pin their state. A state sums up every token so far and cannot be wound back, so with one no prefix is ever reused.
"""

from tonnage.core.sizes import ceil_div
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import Page, PagePool
from tonnage.scheduler.sequence import PageTable, Request, first_page_needed
from tonnage.spec.kv_layout import PAGE_TOKENS, pages_at_most


class KVCacheManager:
    def __init__(self, store: PagePool, limits: Limits) -> None:
        self.store, self.windows = store, limits.windows
        self._chunk_tokens, self._state_pages = limits.chunk_tokens, limits.state_pages
        self.caching = limits.prefix_caching and not limits.state_pages

    def pages_for(self, tokens: int) -> int:
        return self._state_pages + sum(pages_at_most(window, tokens, self._chunk_tokens) for window in self.windows)

    def may_have_prefix(self, request: Request, tokens: int) -> bool:
        """False if `find_prefix` cannot find so many tokens. It looks only at the last of their pages."""
        pages = ceil_div(tokens, PAGE_TOKENS)
        if pages <= 0:
            return True
        full_groups = (group for group, window in enumerate(self.windows) if window is None)
        return pages <= request.reusable_pages and all(
            request.key(group, pages - 1) in self.store.index for group in full_groups
        )

    def find_prefix(self, request: Request) -> list[PageTable]:
        """The tables of the longest cached prefix. A window needs only its last pages to be there."""
        index, best = self.store.index, 0
        last_missing = [-1] * len(self.windows)
        for number in range(0 if self._state_pages else request.reusable_pages):
            for group in range(len(self.windows)):
                if request.key(group, number) not in index:
                    last_missing[group] = number
            needed = [first_page_needed(window, (number + 1) * PAGE_TOKENS) for window in self.windows]
            if all(missing < first for missing, first in zip(last_missing, needed, strict=True)):
                best = number + 1
            elif any(missing >= 0 and not window for missing, window in zip(last_missing, self.windows, strict=True)):
                break
        firsts = [first_page_needed(window, best * PAGE_TOKENS) for window in self.windows]
        return [
            PageTable(first, [index[request.key(group, number)] for number in range(first, best)])
            for group, first in enumerate(firsts)
        ]

    def attach(self, request: Request, prefix: list[PageTable], *, spilled: bool) -> None:
        request.tables, request.spilled = prefix, spilled
        request.scheduled = request.computed = prefix[0].end * PAGE_TOKENS
        for page in request.pages():
            self.store.hold(page)
        if not spilled:
            self.store.pin(request.pages())
        request.state = self.store.allocate(0, self._state_pages)

    def missing(self, request: Request, count: int) -> int:
        """The new pages that `count` more tokens take."""
        end = ceil_div(request.scheduled + count, PAGE_TOKENS)
        return sum(max(0, end - table.end) for table in request.tables)

    def grow(self, request: Request, count: int) -> list[Page]:
        """Schedule `count` more tokens. Returns the new pages, which are pinned."""
        request.scheduled += count
        end, added = ceil_div(request.scheduled, PAGE_TOKENS), []
        for group, table in enumerate(request.tables):
            if end > table.end:
                pages = self.store.allocate(group, end - table.end)
                table.pages += pages
                added += pages
        return added

    def advance(self, request: Request, count: int) -> None:
        """End a step that computed `count` real tokens.

        Pages that have filled are published. Those that have left their window, or got no real token, are let go.
        """
        request.drop_drafts()
        filled = range(request.computed // PAGE_TOKENS, (request.computed + count) // PAGE_TOKENS)
        request.computed += count
        end = ceil_div(request.scheduled, PAGE_TOKENS)
        if not filled and request.tables[0].end == end:
            return
        for group, table in enumerate(request.tables):
            self._release(request, table.pages[end - table.first :], cache=False)
            del table.pages[end - table.first :]
            for number in () if self._state_pages else filled:
                self.store.publish(table.pages[number - table.first], request.key(group, number))
            passed = first_page_needed(self.windows[group], request.computed) - table.first
            self._release(request, table.pages[:passed], cache=self.caching)
            del table.pages[:passed]
            table.first += passed

    def detach(self, request: Request, *, cache: bool) -> None:
        """With `cache`, its pages stay in the prefix cache, which is how a preempted request finds them again.

        Later pages go first, and so are evicted first: a prefix is of no use without its start.
        """
        numbered = [(table.first + i, page) for table in request.tables for i, page in enumerate(table.pages)]
        numbered.sort(key=lambda entry: -entry[0])
        self._release(request, [page for _, page in numbered], cache=cache)
        self.store.unpin(request.state)
        for page in request.state:
            self.store.release(page, cache=False)
        request.drop_drafts()
        request.tables, request.state, request.spilled = [], [], False
        request.scheduled = request.computed = 0

    def _release(self, request: Request, pages: list[Page], *, cache: bool) -> None:
        if not request.spilled:
            self.store.unpin(pages)
        for page in pages:
            self.store.release(page, cache=cache)
