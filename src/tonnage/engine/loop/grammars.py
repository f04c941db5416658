"""Structured output: grammars, compiled by llguidance into the constraints that sequences carry.

The front end compiles them, and the loop runs them. The library loads with the first one.
"""

import contextlib
import hashlib
import json
import threading
import time
import zlib
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tonnage.core.budget import Lease, Reserve
from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.process import return_free_memory
from tonnage.core.sizes import KIB, MIB, format_bytes
from tonnage.text.grammar.lark import GrammarSource
from tonnage.text.grammar.trial import MAX_ROW_ITEMS, TokenTable, Verdict, child_bytes, new_matcher, try_grammar
from tonnage.text.tokenizer.base import Tokenizer

PARAM = "structured_outputs"
MAX_GRAMMAR_CHARS = 2 * MIB

# Allowances, measured with llguidance 1.9.
_LIBRARY_BYTES = 8 * MIB
_TABLE_BYTES_PER_TOKEN = 176
_SLICED_TABLE_BYTES_PER_TOKEN = 440  # with the tables that make a mask inside a bounded string twenty times as quick
_STATE_BYTES = 800  # of the lexer, which makes its states as it meets them
_HISTORY_BYTES_PER_TOKEN = 192  # of the parser, which keeps a row of items for each lexeme; this covers short rows
_ITEM_BYTES = 8
_ITEMS_PER_PROPERTY = 5

_FIRST_STATES, _MAX_STATES = 2048, 65536
_RENEWAL_TOKENS = 64  # a lexer that fills up again within so many tokens is too small
_FIRST_ROW_ITEMS = 32
_HISTORY_STEP_BYTES = 256 * KIB  # a sequence's long rows start with this much, and lease as much again at a time
_USUAL_TRIAL_BYTES, _MAX_TRIAL_BYTES = 4 * MIB, 64 * MIB
_REMEMBERED_BYTES = 512 * KIB  # of verdicts, compressed

# A request's grammar may take this much of the engine's thread for each token, and save up to a second of it.
_TOKEN_SECONDS = 0.002
_SECONDS_PER_VOCABULARY_TOKEN = 1e-7
_SECONDS_PER_PROPERTY = 1e-5
_MAX_SAVED_SECONDS = 1.0


class CpuAllowance:
    """The time on the engine's thread that one request's grammar has left. Each token adds to it."""

    def __init__(self, vocab_size: int, width: int) -> None:
        self.token_seconds = _TOKEN_SECONDS + vocab_size * _SECONDS_PER_VOCABULARY_TOKEN + width * _SECONDS_PER_PROPERTY
        self.seconds = _MAX_SAVED_SECONDS

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.seconds -= time.thread_time() - started

    def add_token(self) -> None:
        self.seconds = min(self.seconds + self.token_seconds, _MAX_SAVED_SECONDS)


@dataclass(frozen=True)
class Grammar:
    """One request's compiled grammar, which its sequences share."""

    vocabulary: Any
    definition: str
    matcher: Any  # at the start; its copies share one lexer
    kept_bytes: int
    width: int  # of its widest schema
    is_custom: bool  # Lark or GBNF, whose parser rows can grow with the output
    row_items: int  # the matcher's limit
    max_growth_bytes: int  # that its sequences may lease as they run
    allowance: CpuAllowance

    def seq_bytes(self, max_tokens: int) -> int:
        """For one sequence while it runs: a lexer of its own, its parser's history, and the allowed tokens as ids."""
        growing_bytes = _FIRST_STATES * _STATE_BYTES + _HISTORY_STEP_BYTES + max_tokens * _HISTORY_BYTES_PER_TOKEN
        return self.kept_bytes + growing_bytes + 4 * int(self.vocabulary.vocab_size)


class GrammarCompiler:
    """The compiler of grammars, with a cache of those that it has checked.

    Safe to call from several threads. Nearly all of its time is spent in a child process, or without the GIL.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], reserve: Reserve, output: Reserve
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.special_ids = frozenset(token for token in tokenizer.special_ids.union(eos_ids) if token < vocab_size)
        self._reserve = reserve
        self._output = output
        self._vocabulary: Any = None
        self._vocabulary_lock = threading.Lock()
        self._verdicts = _VerdictCache()
        self._turns = threading.Condition()
        self._compiling_bytes = 0

    def compile(self, source: GrammarSource) -> Grammar:
        if not self._tokenizer.vocab_size:
            raise InputError("structured output needs a tokenizer, and --skip-tokenizer-init loads none", PARAM)
        if (chars := sum(map(len, source))) > MAX_GRAMMAR_CHARS:
            raise InputError(f"the grammar has {chars:,} characters, and the limit is {MAX_GRAMMAR_CHARS:,}", PARAM)
        verdict = self._verdict(source, chars)
        with self._vocabulary_lock:
            self._vocabulary = self._vocabulary or self._load_vocabulary()
        is_custom = source.answer_format == "grammar"
        row_items = max(_FIRST_ROW_ITEMS, verdict.width * _ITEMS_PER_PROPERTY) if is_custom else MAX_ROW_ITEMS
        # A sequence's room for a matcher of its own lies idle until the shared lexer is full, so that lexer may use it.
        states = _FIRST_STATES + verdict.kept_bytes // _STATE_BYTES
        with self._lease(verdict.peak_bytes):
            matcher = new_matcher(self._vocabulary, verdict.definition, states, row_items)
            if verdict.kept_bytes > MIB:
                return_free_memory()
        if matcher.is_error() and not (_has_full_lexer(matcher) or _has_full_row(matcher)):
            raise _refusal(matcher.get_error())
        return Grammar(
            self._vocabulary,
            verdict.definition,
            matcher,
            kept_bytes=verdict.kept_bytes + 4 * len(verdict.definition),
            width=verdict.width,
            is_custom=is_custom,
            row_items=row_items,
            max_growth_bytes=self._reserve.capacity_bytes // 2,
            allowance=CpuAllowance(self._vocab_size, verdict.width),
        )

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
        raise _refusal(f"{verdict.error}; make it smaller, or raise --memory-limit" if can_get_more else verdict.error)

    def _load_vocabulary(self) -> Any:
        """Its tables stay, so they are taken out of the room for output, of which some must remain."""
        room_bytes = self._output.capacity_bytes
        table_bytes = _LIBRARY_BYTES + self._vocab_size * _SLICED_TABLE_BYTES_PER_TOKEN
        is_sliced = table_bytes <= room_bytes // 2
        if not is_sliced:
            table_bytes = _LIBRARY_BYTES + self._vocab_size * _TABLE_BYTES_PER_TOKEN
        if table_bytes > room_bytes * 3 // 4:
            raise _no_room(table_bytes, "for this vocabulary")
        self._output.set_aside(table_bytes)
        from llguidance import LLTokenizer, TokenizerWrapper

        table = TokenTable(list(map(self._tokenizer.token_bytes, range(self._vocab_size))), sorted(self.special_ids))
        vocabulary = LLTokenizer(TokenizerWrapper(table), slices=None if is_sliced else [])
        table.tokens.clear()
        return_free_memory()
        return vocabulary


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


class GrammarConstraint:
    """One sequence's grammar matcher, within bounds on memory and time.

    llguidance does not tell what a matcher holds, but it enforces limits on lexer states and on the items of a parser
    row. So a matcher starts with low limits, and one that reaches a limit is made anew, with more leased if need be.
    """

    def __init__(self, grammar: Grammar, stop_token_ids: Collection[int], growth: Lease) -> None:
        self._grammar: Grammar | None = replace(grammar, matcher=None)  # a renewal must free the shared lexer
        self._matcher = grammar.matcher.deep_copy()
        self._stop_token_ids = list(stop_token_ids)
        self._growth = growth
        self._states, self._row_items = _FIRST_STATES, grammar.row_items
        self._spare_history_bytes = _HISTORY_STEP_BYTES
        self._tokens = array("i")
        self._renewed_at: int | None = None
        self._failure = ""

    def allowed(self) -> NDArray[np.int32]:
        """After a failure it allows token 0, and `accept` then raises."""
        grammar = self._grammar
        assert grammar
        if grammar.allowance.seconds < 0:
            self._failure = (
                f"it takes more than {grammar.allowance.token_seconds * 1000:.0f} ms a token, which would hold up "
                "other requests; make it less ambiguous, and repeat with * or + in place of recursion"
            )
            return np.zeros(1, np.int32)
        with grammar.allowance.spending():
            bits = self._matcher.compute_bitmask()
            while self._renew(grammar):
                bits = self._matcher.compute_bitmask()
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=grammar.vocabulary.vocab_size, bitorder="little")
        if mask[-1]:
            mask[self._stop_token_ids] = 1
        allowed = np.flatnonzero(mask[:-1].view(bool)).astype(np.int32)
        if self._matcher.is_error() or not len(allowed):
            self._failure = self._matcher.get_error() or "no token of the vocabulary continues it"
            return np.zeros(1, np.int32)
        return allowed

    def accept(self, token: int) -> bool:
        grammar = self._grammar
        assert grammar
        if not self._failure and token not in self._stop_token_ids:
            self._tokens.append(token)
            grammar.allowance.add_token()
            with grammar.allowance.spending():
                self._matcher.consume_token(token)
                while self._renew(grammar):
                    pass
            self._failure = self._matcher.get_error() or self._lease_history(grammar, token)
        if self._failure:
            raise InputError(f"the grammar could not be followed: {_tidy(self._failure)}", PARAM)
        return bool(self._matcher.is_stopped())

    def close(self) -> None:
        self._matcher = self._grammar = None

    def _lease_history(self, grammar: Grammar, token: int) -> str:
        """Lease the long rows that the token may have added. Returns why that failed, if it did.

        In a custom grammar each byte may end a lexeme. In JSON, a row is long only where a key or an item may follow.
        """
        text = grammar.vocabulary.decode_bytes([token])
        if grammar.is_custom:
            items = len(text) * self._row_items
        else:
            items = sum(map(text.count, b"{[,")) * grammar.width * _ITEMS_PER_PROPERTY
        self._spare_history_bytes -= items * _ITEM_BYTES
        while self._spare_history_bytes < 0:
            if not self._lease_more(grammar, _HISTORY_STEP_BYTES):
                fix = "repeat with * or + in place of right recursion" if grammar.is_custom else "list fewer properties"
                need = f"its parser needs more than the {format_bytes(self._growth.amount)} that the reserve can spare"
                return f"{need}; {fix}, or raise --memory-limit"
            self._spare_history_bytes += _HISTORY_STEP_BYTES
        return ""

    def _renew(self, grammar: Grammar) -> bool:
        """Returns whether the matcher had reached a limit, and there is now a new one."""
        if _has_full_row(self._matcher) and self._row_items < MAX_ROW_ITEMS:
            self._row_items = min(2 * self._row_items, MAX_ROW_ITEMS)
        elif _has_full_lexer(self._matcher):
            since = _RENEWAL_TOKENS if self._renewed_at is None else len(self._tokens) - self._renewed_at
            if since < _RENEWAL_TOKENS and not self._grow_lexer(grammar) and since == 0:
                return False
            self._renewed_at = len(self._tokens)
        else:
            return False
        self._matcher = None
        self._matcher = new_matcher(grammar.vocabulary, grammar.definition, self._states, self._row_items)
        self._matcher.consume_tokens(self._tokens.tolist())
        return True

    def _grow_lexer(self, grammar: Grammar) -> bool:
        if self._states == _MAX_STATES or not self._lease_more(grammar, self._states * _STATE_BYTES):
            return False
        self._states *= 2
        return True

    def _lease_more(self, grammar: Grammar, size_bytes: int) -> bool:
        if self._growth.amount + size_bytes > grammar.max_growth_bytes:
            return False
        try:
            self._growth.resize(self._growth.amount + size_bytes)
        except OverloadedError:
            return False
        return True


def _has_full_lexer(matcher: Any) -> bool:
    """If it fills up in the middle of a token that it had allowed, the token is blamed."""
    return any(words in matcher.get_error() for words in ("too many states", "fails parse"))


def _has_full_row(matcher: Any) -> bool:
    return "Current row has" in matcher.get_error()


def _no_room(size_bytes: int, purpose: str) -> InputError:
    need = f"structured output needs {format_bytes(size_bytes)} {purpose}"
    return InputError(f"{need}, which the plan's reserve cannot spare: raise --memory-limit", PARAM)


def _refusal(error: str) -> InputError:
    return InputError(f"the grammar cannot be used: {_tidy(error)}", PARAM)


def _tidy(error: str) -> str:
    return error.removesuffix("<non-verbose/>").strip()[:1000]
