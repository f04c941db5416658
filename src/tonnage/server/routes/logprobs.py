"""The engine's logprob tables in the three forms that the routes show, one row at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tonnage.core.api.logprobs import Logprobs
from tonnage.core.sequences import TokenLogprobs
from tonnage.server.http.json_stream import Rows
from tonnage.text.tokenizer.base import Tokenizer

FLOOR = -9999.0  # JSON has no minus infinity; this is what OpenAI and vLLM send for it

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobWriter:
    """Writes one request's logprobs in OpenAI's shapes for chat and for completions."""

    def __init__(self, tokenizer: Tokenizer, alternatives: int, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._alternatives = None if alternatives == -1 else alternatives
        self._name = "token_id:{}".format if as_token_ids else tokenizer.token_text

    def for_chat(self, table: Logprobs) -> dict[str, Any]:
        rows = (row for row in _rows([table]) if row is not None)
        return {"content": Rows(map(self._chat_row, rows))}

    def for_completion(
        self, tables: Sequence[Logprobs], tokens: Iterable[int], offsets: Iterable[int]
    ) -> dict[str, Any]:
        return {
            "text_offset": Rows(offsets),
            "token_logprobs": Rows(row and _finite(row.logprob) for row in _rows(tables)),
            "tokens": Rows(map(self._name, tokens)),
            "top_logprobs": Rows(row and self._completion_row(row) for row in _rows(tables)),
        }

    def offsets(self, tokens: Iterable[int], start: int, special_tokens_show: bool) -> Iterator[int]:
        """Where each token starts in the text, then where the last ends. A split character counts where it begins."""
        hidden = () if special_tokens_show else self._tokenizer.special_ids
        spell = self._tokenizer.token_bytes
        widths = (0 if token in hidden else len(spell(token).translate(None, _CONTINUATION_BYTES)) for token in tokens)
        return itertools.accumulate(widths, initial=start)

    def _top(self, row: TokenLogprobs) -> Iterator[tuple[int, float]]:
        return itertools.islice(zip(row.top_tokens, row.top_logprobs, strict=True), self._alternatives)

    def _chat_row(self, row: TokenLogprobs) -> dict[str, Any]:
        top = list(itertools.starmap(self._chat_entry, self._top(row)))
        return {**self._chat_entry(row.token, row.logprob), "top_logprobs": top}

    def _chat_entry(self, token: int, logprob: float) -> dict[str, Any]:
        token_bytes = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": token_bytes}

    def _completion_row(self, row: TokenLogprobs) -> dict[str, float]:
        entries: dict[str, float] = {}
        for token, logprob in ((row.token, row.logprob), *self._top(row)):
            # The position's own token is first, as in vLLM. Parts of characters read alike: the first one stays.
            entries.setdefault(self._name(token), _finite(logprob))
        return entries


def prompt_logprobs(table: Logprobs) -> Rows:
    """vLLM's form: for each position, a mapping from token id to its logprob, rank and text."""
    return Rows(
        entries and {token: {**vars(entry), "logprob": _finite(entry.logprob)} for token, entry in entries.items()}
        for entries in table
    )


def _rows(tables: Sequence[Logprobs]) -> Iterator[TokenLogprobs | None]:
    return (table.row(index) for table in tables for index in range(len(table)))


def _finite(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR  # NaN fails the comparison too
