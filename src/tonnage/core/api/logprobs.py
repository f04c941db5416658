"""Logprobs, stored in flat arrays and shown as vLLM's list of dicts."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import overload

from tonnage.core.sequences import TokenLogprobs


@dataclass
class Logprob:
    """One token's log probability and rank, as in vLLM."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


class LogprobTable:
    """A sequence's logprobs, in flat arrays.

    One row per position: the token itself, then its alternatives. One thread may read while another appends.
    """

    __slots__ = ("_logprobs", "_ranks", "_tokens", "_width")

    def __init__(self) -> None:
        self._tokens = array("i")
        self._logprobs = array("f")
        self._ranks = array("i")
        self._width = 1

    @staticmethod
    def row_bytes(alternatives: int) -> int:
        """Four bytes for the rank and eight for each entry, and an eighth more, since arrays grow ahead of need."""
        return 5 + 9 * (1 + alternatives)

    def __len__(self) -> int:
        return len(self._ranks)

    def append(self, row: TokenLogprobs) -> None:
        self._width = 1 + len(row.top_tokens)
        self._tokens.append(row.token)
        self._tokens.extend(row.top_tokens)
        self._logprobs.append(row.logprob)
        self._logprobs.extend(row.top_logprobs)
        self._ranks.append(row.rank)  # last, because it publishes the row

    def row(self, index: int) -> TokenLogprobs:
        span = slice(index * self._width, (index + 1) * self._width)
        token, *top_tokens = self._tokens[span]
        logprob, *top_logprobs = self._logprobs[span]
        return TokenLogprobs(token, logprob, self._ranks[index], top_tokens, top_logprobs)

    def total(self, start: int, stop: int) -> float:
        return sum(self._logprobs[start * self._width : stop * self._width : self._width])


class Logprobs(Sequence[dict[int, Logprob] | None]):
    """A view of a LogprobTable, as vLLM's list of dicts.

    Some rows of a table, each made into a dict when it is asked for: the token first, then the likeliest others.

    Row -1 stands for a prompt's first token, which has no logprob and reads as None.
    """

    def __init__(self, table: LogprobTable, rows: range, token_text: Callable[[int], str] | None) -> None:
        self._table = table
        self._rows = rows
        self._token_text = token_text

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> dict[int, Logprob] | None: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[int, Logprob] | None]: ...
    def __getitem__(self, index: int | slice) -> dict[int, Logprob] | list[dict[int, Logprob] | None] | None:
        if isinstance(index, slice):  # a real list, since ms-swift rewrites a slice's dicts in place
            return list(Logprobs(self._table, self._rows[index], self._token_text))
        if (row := self.row(index)) is None:
            return None
        entries = {row.token: self._entry(row.token, row.logprob, row.rank)}
        for rank, (token, logprob) in enumerate(zip(row.top_tokens, row.top_logprobs, strict=True), 1):
            if token != row.token:
                entries[token] = self._entry(token, logprob, rank)
        return entries

    def row(self, index: int) -> TokenLogprobs | None:
        """The plain numbers at one position, which cost far less than its dict."""
        return None if self._rows[index] < 0 else self._table.row(self._rows[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A pickle or a deep copy is a plain list, and leaves the tokenizer behind."""
        return list, (list(self),)

    def _entry(self, token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, self._token_text(token) if self._token_text else None)
