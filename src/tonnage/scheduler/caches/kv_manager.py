"""The KV cache manager: it fills a sequence's page tables from the prefix cache, grows them, and frees them.

A resident sequence pins every page that it holds. A spilled one pins only the pages that a step writes, for that step.
"""

from tonnage.core.sizes import ceil_div
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import Page, PagePool
from tonnage.scheduler.sequence import PageTable, Sequence, first_page_needed
from tonnage.spec.kv_layout import PAGE_TOKENS, pages_at_most


class KVCacheManager:
    """The allocator of sequences' pages, on top of the page pool."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self.windows = pool, limits.windows
        self._chunk_tokens, self._caching = limits.chunk_tokens, limits.prefix_caching

    def pages_for(self, tokens: int) -> int:
        return sum(pages_at_most(window, tokens, self._chunk_tokens) for window in self.windows)

    def may_have_prefix(self, seq: Sequence, tokens: int) -> bool:
        """False if the cache cannot have so many tokens. It looks only at the last of their pages."""
        pages = ceil_div(tokens, PAGE_TOKENS)
        if pages <= 0:
            return True
        full_groups = (group for group, window in enumerate(self.windows) if window is None)
        return pages <= seq.reusable_pages and all(
            seq.page_hash(group, pages - 1) in self.pool.index for group in full_groups
        )

    def cached_lengths(self, seq: Sequence) -> list[int]:
        """The tokens of each cached prefix, from 0 up. A window needs only its last pages to be there."""
        index, lengths = self.pool.index, [0]
        last_missing = [-1] * len(self.windows)
        for number in range(seq.reusable_pages):
            for group in range(len(self.windows)):
                if seq.page_hash(group, number) not in index:
                    last_missing[group] = number
            needed = [first_page_needed(window, (number + 1) * PAGE_TOKENS) for window in self.windows]
            if all(missing < first for missing, first in zip(last_missing, needed, strict=True)):
                lengths.append((number + 1) * PAGE_TOKENS)
            elif any(missing >= 0 and not window for missing, window in zip(last_missing, self.windows, strict=True)):
                break
        return lengths

    def cached_tables(self, seq: Sequence, tokens: int) -> list[PageTable]:
        """The tables of one of those prefixes."""
        index, end = self.pool.index, tokens // PAGE_TOKENS
        firsts = [first_page_needed(window, tokens) for window in self.windows]
        return [
            PageTable(first, [index[seq.page_hash(group, number)] for number in range(first, end)])
            for group, first in enumerate(firsts)
        ]

    def attach(self, seq: Sequence, prefix: list[PageTable], *, spilled: bool) -> None:
        seq.tables, seq.spilled = prefix, spilled
        seq.scheduled = seq.computed = prefix[0].end * PAGE_TOKENS
        for page in seq.pages():
            self.pool.acquire(page)
        if not spilled:
            self.pool.pin(seq.pages())

    def missing(self, seq: Sequence, count: int) -> int:
        """The new pages that `count` more tokens take."""
        end = ceil_div(seq.scheduled + count, PAGE_TOKENS)
        return sum(max(0, end - table.end) for table in seq.tables)

    def grow(self, seq: Sequence, count: int) -> list[Page]:
        """Schedule `count` more tokens. Returns the new pages, which are pinned."""
        seq.scheduled += count
        end, added = ceil_div(seq.scheduled, PAGE_TOKENS), []
        for group, table in enumerate(seq.tables):
            if end > table.end:
                pages = self.pool.allocate(group, end - table.end)
                table.pages += pages
                added += pages
        return added

    def advance(self, seq: Sequence, count: int) -> None:
        """End a step that computed `count` real tokens.

        Pages that have filled are published. Those that have left their window, or got no real token, are let go.
        """
        filled = range(seq.computed // PAGE_TOKENS, (seq.computed + count) // PAGE_TOKENS)
        seq.computed += count
        end = ceil_div(seq.scheduled, PAGE_TOKENS)
        if not filled and seq.tables[0].end == end:
            return
        for group, table in enumerate(seq.tables):
            self._release(seq, table.pages[end - table.first :], cache=False)
            del table.pages[end - table.first :]
            for number in filled:
                self.pool.publish(table.pages[number - table.first], seq.page_hash(group, number))
            passed = first_page_needed(self.windows[group], seq.computed) - table.first
            self._release(seq, table.pages[:passed], cache=self._caching)
            del table.pages[:passed]
            table.first += passed

    def detach(self, seq: Sequence, *, cache: bool) -> None:
        """Free its pages. With `cache` they stay in the prefix cache, where a preempted sequence finds them again.

        Later pages go first, and so are evicted first: a prefix is of no use without its start.
        """
        numbered = [(table.first + i, page) for table in seq.tables for i, page in enumerate(table.pages)]
        numbered.sort(key=lambda entry: -entry[0])
        self._release(seq, [page for _, page in numbered], cache=cache)
        seq.drop_drafts()
        seq.tables, seq.spilled = [], False
        seq.scheduled = seq.computed = 0

    def _release(self, seq: Sequence, pages: list[Page], *, cache: bool) -> None:
        if not seq.spilled:
            self.pool.unpin(pages)
        for page in pages:
            self.pool.release(page, cache=cache)
