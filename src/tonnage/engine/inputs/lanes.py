"""The threads that render and tokenize for AsyncLLMEngine. Small inputs have one to themselves, so none waits long."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tonnage.core.budget import Reserve
from tonnage.core.errors import OverloadedError
from tonnage.text.tokenizer.long_text import PIECE_SCRATCH_BYTES

T = TypeVar("T")

SLOW_THREADS = 4
_SMALL_CHARS = 16_384  # about 10 ms of tokenizing
_CHARS_PER_VALUE = 16


class TooSlowError(Exception):
    """Work in the quick lane has turned out to be long. It is done again in the slow lane."""


class Lanes:
    """Two thread pools for input processing: a quick lane for small inputs, and a slow lane for the rest."""

    def __init__(self, reserve: Reserve) -> None:
        # One thread keeps small requests in their order. `Admission` has set its scratch space aside.
        self.quick = ThreadPoolExecutor(1, thread_name_prefix="tonnage-text")
        self.slow = ThreadPoolExecutor(SLOW_THREADS, thread_name_prefix="tonnage-long-text")
        self._reserve = reserve
        self._running = 0  # in the slow lane
        self._one_ended = threading.Condition()

    async def run(self, work: Callable[[bool], T], quickly: bool) -> T:
        """`work` is told whether it is in the quick lane."""
        if quickly:
            try:
                return await asyncio.wrap_future(self.quick.submit(work, True))
            except TooSlowError:
                pass
        return await asyncio.wrap_future(self.slow.submit(self.run_slowly, work))

    def run_slowly(self, work: Callable[[bool], T]) -> T:
        """For a thread of the slow lane. Work that finds no memory waits for the other threads', and tries again."""
        tries_left = SLOW_THREADS
        while True:
            tries_left -= 1
            try:
                return self._try(work)
            except OverloadedError:
                with self._one_ended:
                    if not (tries_left and self._running):
                        raise
                    self._one_ended.wait()

    def _try(self, work: Callable[[bool], T]) -> T:
        with self._one_ended:
            self._running += 1
        try:
            with self._reserve.lease(PIECE_SCRATCH_BYTES):
                return work(False)
        finally:
            with self._one_ended:
                self._running -= 1
                self._one_ended.notify_all()


def is_small(value: object) -> bool:
    """Whether this is plain data with little text. It looks at no more of it than that takes."""
    chars_left, unseen = _SMALL_CHARS, [value]
    while unseen and chars_left >= 0:
        item = unseen.pop()
        if isinstance(item, str):
            chars_left -= len(item)
        elif isinstance(item, Mapping | list | tuple):
            chars_left -= _CHARS_PER_VALUE * len(item)
            if chars_left >= 0:
                unseen += [*item, *item.values()] if isinstance(item, Mapping) else item
        elif not isinstance(item, int | float | None):
            return False
    return chars_left >= 0
