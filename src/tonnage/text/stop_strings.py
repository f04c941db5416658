"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, except what may be the start of a stop string; that is held until later text decides it."""

    __slots__ = ("_held", "_include_match", "_stops", "match")

    def __init__(self, stops: Sequence[str], *, include_match: bool = False) -> None:
        self._stops = stops
        self._include_match = include_match
        self._held = ""
        self.match: str | None = None  # once set, no more text passes

    def push(self, new: str, *, may_stop: bool = True) -> str:
        if not new or self.match is not None:
            return ""
        text = self._held + new
        if may_stop and (found := self._first_match(text)) is not None:
            end, start, self.match = found
            self._held = ""
            return text[: end if self._include_match else start]
        undecided = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[undecided:]
        return text[:undecided]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """(end, start, string) of the match that ends first in the new text; the longest, if several end together."""
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)


def start_of_partial(text: str, stop: str, first: int = 0) -> int:
    """Where the text's longest ending that begins `stop` starts; the text's length if there is none."""
    start = text.find(stop[0], max(first, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
