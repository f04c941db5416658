"""The front end's half of structured output: a grammar is tried in a child process, and its memory is counted."""

import contextlib
import hashlib
import json
import threading
import zlib
from collections.abc import Collection, Iterator

from tonnage.core.budget import Reserve
from tonnage.core.errors import InputError
from tonnage.core.sizes import KIB, MIB, format_bytes
from tonnage.engine.loop.grammars import PARAM, Grammar, GrammarVocabulary, refusal
from tonnage.text.grammar.lark import GrammarSource
from tonnage.text.grammar.trial import Verdict, child_bytes, try_grammar
from tonnage.text.tokenizer.base import Tokenizer

MAX_GRAMMAR_CHARS = 2 * MIB

# Allowances, measured with llguidance 1.9.
_LIBRARY_BYTES = 8 * MIB
_TABLE_BYTES_PER_TOKEN = 176
_SLICED_TABLE_BYTES_PER_TOKEN = 440

_USUAL_TRIAL_BYTES, _MAX_TRIAL_BYTES = 4 * MIB, 64 * MIB
_REMEMBERED_BYTES = 512 * KIB  # of verdicts, compressed


class GrammarChecker:
    """The check that a grammar passes before the loop compiles it, with a cache of those that have passed.

    Safe to call from several threads. Nearly all of its time is spent in a child process.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], reserve: Reserve, output: Reserve
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.special_ids = frozenset(token for token in tokenizer.special_ids.union(eos_ids) if token < vocab_size)
        self._reserve = reserve
        self._output = output
        self._vocabulary: GrammarVocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._verdicts = _VerdictCache()
        self._turns = threading.Condition()
        self._compiling_bytes = 0

    def check(self, source: GrammarSource) -> Grammar:
        if not self._tokenizer.vocab_size:
            raise InputError("structured output needs a tokenizer, and --skip-tokenizer-init loads none", PARAM)
        if (chars := sum(map(len, source))) > MAX_GRAMMAR_CHARS:
            raise InputError(f"the grammar has {chars:,} characters, and the limit is {MAX_GRAMMAR_CHARS:,}", PARAM)
        verdict = self._verdict(source, chars)
        with self._vocabulary_lock:
            self._vocabulary = self._vocabulary or self._set_aside_tables()
        return Grammar(self._vocabulary, verdict, is_custom=source.answer_format == "grammar")

    @property
    def _max_compiling_bytes(self) -> int:
        return self._reserve.capacity_bytes * 3 // 4

    @contextlib.contextmanager
    def _lease(self, size_bytes: int) -> Iterator[None]:
        """Compilers wait for each other, so that together they leave some of the reserve to other requests."""
        with self._turns:
            self._turns.wait_for(
                lambda: not self._compiling_bytes or self._compiling_bytes + size_bytes <= self._max_compiling_bytes
            )
            self._compiling_bytes += size_bytes
        try:
            with self._reserve.lease(size_bytes, PARAM):
                yield
        finally:
            with self._turns:
                self._compiling_bytes -= size_bytes
                self._turns.notify_all()

    def _verdict(self, source: GrammarSource, chars: int) -> Verdict:
        """Most grammars pass with little memory, so several can be tried at once. The others are tried again."""
        key = hashlib.blake2b(json.dumps(source).encode(), digest_size=16).digest()
        if verdict := self._verdicts.get(key):
            return verdict
        base_bytes = child_bytes(self._vocab_size) + 4 * chars  # the task is copied on its way, and so is the verdict
        if base_bytes + _USUAL_TRIAL_BYTES > self._reserve.capacity_bytes:
            raise _no_room(base_bytes + _USUAL_TRIAL_BYTES, "to compile this grammar")
        most_bytes = max(_USUAL_TRIAL_BYTES, min(_MAX_TRIAL_BYTES, self._max_compiling_bytes - base_bytes))
        special = {token: self._tokenizer.token_name(token) for token in self.special_ids}
        for limit_bytes in sorted({_USUAL_TRIAL_BYTES, most_bytes}):
            with self._lease(base_bytes + limit_bytes):
                verdict = try_grammar(source, self._vocab_size, special, limit_bytes)
            if not verdict.error:
                self._verdicts.put(key, verdict)
                return verdict
            if not verdict.hit_limit:
                break
        assert verdict
        can_get_more = verdict.hit_limit and most_bytes < _MAX_TRIAL_BYTES
        raise refusal(f"{verdict.error}; make it smaller, or raise --memory-limit" if can_get_more else verdict.error)

    def _set_aside_tables(self) -> GrammarVocabulary:
        """The vocabulary's tables stay, so they are taken out of the room for output, of which some must remain."""
        room_bytes = self._output.capacity_bytes
        table_bytes = _LIBRARY_BYTES + self._vocab_size * _SLICED_TABLE_BYTES_PER_TOKEN
        is_sliced = table_bytes <= room_bytes // 2
        if not is_sliced:
            table_bytes = _LIBRARY_BYTES + self._vocab_size * _TABLE_BYTES_PER_TOKEN
        if table_bytes > room_bytes * 3 // 4:
            raise _no_room(table_bytes, "for this vocabulary")
        self._output.set_aside(table_bytes)
        return GrammarVocabulary(self._vocab_size, self.special_ids, is_sliced)


class _VerdictCache:
    """The latest grammars that passed their trial."""

    def __init__(self) -> None:
        self._entries: dict[bytes, bytes] = {}  # oldest first
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Verdict | None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = entry
        return Verdict(*json.loads(zlib.decompress(entry)))

    def put(self, key: bytes, verdict: Verdict) -> None:
        entry = zlib.compress(json.dumps(verdict).encode())
        with self._lock:
            self._entries[key] = entry
            while sum(map(len, self._entries.values())) > _REMEMBERED_BYTES:
                del self._entries[next(iter(self._entries))]


def _no_room(size_bytes: int, purpose: str) -> InputError:
    need = f"structured output needs {format_bytes(size_bytes)} {purpose}"
    return InputError(f"{need}, which the plan's reserve cannot spare: raise --memory-limit", PARAM)
