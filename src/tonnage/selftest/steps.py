"""The steps at which the kernels are checked, and their page tables.

The reference runs at most 283 rows. A larger step is several copies of a small one, and each copy must give its result.
A long context is a page table that lists the same few pages many times.
"""

import itertools
import random
from typing import NamedTuple

from tonnage.core.sizes import ceil_div
from tonnage.spec.kv_layout import PAGE_TOKENS, CacheLayout

LONGEST_CONTEXT = 8_500  # enough for split keys, and for a library's prefill to take several slabs
_HISTORY_PAGES = 7
_FULL_SPAN_ROWS = 256


class Span(NamedTuple):
    """One sequence's rows in a step."""

    rows: int
    position: int  # of the first


class Step(NamedTuple):
    """The sequences of a step. The device runs them `copies` times over, and the reference once."""

    spans: tuple[Span, ...]
    copies: int = 1
    spilled: bool = False  # some earlier pages are missing from the table, and are merged in afterwards

    @property
    def rows(self) -> int:
        """Of one copy."""
        return sum(span.rows for span in self.spans)

    def __str__(self) -> str:
        rows = self.rows * self.copies
        return f"{rows:,} rows" if rows > 1 else "1 row"


def steps_for(max_rows: int, context: int, *, causal: bool = True, spills: bool = False) -> list[Step]:
    """At least one for each doubling of the rows, as kernels and tiles change with them. The first writes history."""
    full = min(_FULL_SPAN_ROWS, max_rows, context)
    ladder: list[tuple[list[tuple[int, int]], list[int]]] = [
        ([(min(_HISTORY_PAGES * PAGE_TOKENS, full), 0)], [1]),
        ([(1, LONGEST_CONTEXT)], [1]),
        ([(1, 37), (1, 300), (1, 63)], [1, 2, 13]),
        ([(4, 45), (1, 70), (4, 31)], [1, 2]),  # as with drafts
        ([(3, LONGEST_CONTEXT), (1, 20)], [1]),
        ([(29, 0), (1, 100), (13, 50)], [1, 2]),
        ([(139, LONGEST_CONTEXT), (1, 40)], [1]),
        ([(150, 0), (133, 77)], [1 << power for power in range(max_rows.bit_length())]),
        ([(full, 32)], [max_rows // full]),
    ]

    def placed(spans: list[tuple[int, int]]) -> tuple[Span, ...]:
        return tuple(Span(rows, min(position, context - rows) if causal else 0) for rows, position in spans)

    steps = [Step(placed(spans), copies) for spans, counts in ladder for copies in counts]
    if spills:
        steps += [Step(placed([(rows, 700)]), spilled=True) for rows in (1, min(139, full))]
    fitting = (s for s in steps if s.rows * s.copies <= max_rows and all(span.rows <= context for span in s.spans))
    return list(dict.fromkeys(fitting))


class Tables(NamedTuple):
    """A step's page tables, as in a `Batch`."""

    spans: list[tuple[int, int, int]]
    ranges: list[tuple[int, int, int]]
    slots: list[int]
    state_slots: list[list[int]]
    sources: list[int]  # for each slot from the first that a step may write: the slot that it starts as a copy of


class PoolLayout:
    """The slots of the test's pool: one that no table lists, the history's pages, and then those that a step writes."""

    def __init__(self, cache: CacheLayout, first: Step) -> None:
        self._window, self._has_kv = cache.groups[0].window, cache.groups[0].layer_bytes > 0
        self.history = range(1, 1 + ceil_div(first.rows, PAGE_TOKENS) * self._has_kv)
        self.state = range(self.history.stop, self.history.stop + cache.state_pages)
        self.first_written = self.state.stop

    def tables(self, step: Step, copies: int) -> Tables:
        tables, first_row = Tables([], [], [], [], []), 0

        def own_copy(source: int) -> int:
            tables.sources.append(source)
            return self.first_written + len(tables.sources) - 1

        for _, (rows, position) in itertools.product(range(copies), step.spans):
            first_page = max(0, position - self._window + 1) // PAGE_TOKENS if self._window else 0
            pages = range(first_page, ceil_div(position + rows, PAGE_TOKENS) if self._has_kv else 0)
            tables.spans.append((first_row, rows, position))
            tables.ranges.append((len(tables.slots), first_page, len(pages)))
            first_row += rows
            draw = random.Random(position)
            for page in pages:
                source = draw.choice(self.history)
                if page >= position // PAGE_TOKENS:
                    tables.slots.append(own_copy(source))
                else:
                    tables.slots.append(-1 if step.spilled and page % 2 == 0 else source)
            tables.state_slots.append([own_copy(source) for source in self.state])
        return tables
