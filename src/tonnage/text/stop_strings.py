"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """The stop-string matcher of one sequence.

    Counts the characters that are safe to send: all but a stop string, and an ending that may begin one.

    The time is linear in the text. Each character joins that ending once and leaves it once, for a binary search each.
    """

    __slots__ = ("_ending", "_include_match", "_stops", "match", "safe_chars")

    def __init__(self, stops: Iterable[str], *, include_match: bool = False) -> None:
        self._stops = tuple(sorted(stops))
        self._include_match = include_match
        self._ending = ""  # the text's longest ending that begins a stop string
        self.safe_chars = 0
        self.match: str | None = None  # the first to end; the longest, if several end together

    def push(self, text: str, *, may_stop: bool = True) -> None:
        """After a match, `safe_chars` is final."""
        if self.match is not None:
            return
        ending, safe_chars = self._ending, self.safe_chars
        for char in text:
            ending += char
            while ending and not self._begins_a_stop(ending):
                ending, safe_chars = ending[1:], safe_chars + 1
            if may_stop and ending and ending.endswith(self._stops):
                self.match = max(filter(ending.endswith, self._stops), key=len)
                safe_chars += len(ending) - (0 if self._include_match else len(self.match))
                break
        self._ending, self.safe_chars = ending, safe_chars

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


def start_of_partial(text: str, stop: str, first: int = 0) -> int:
    """Where the text's longest ending that begins `stop` starts; the text's length if there is none."""
    start = text.find(stop[0], max(first, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
