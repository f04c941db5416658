"""The loop's half of structured output: llguidance compiles a grammar into the constraints that sequences carry.

The library loads with the first grammar.
"""

import contextlib
import threading
import time
from array import array
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tonnage.core.errors import InputError
from tonnage.core.process import return_free_memory
from tonnage.core.sizes import KIB, MIB, format_bytes
from tonnage.core.token_mask import TokenMask, has_token, mask_of
from tonnage.text.grammar.trial import MAX_ROW_ITEMS, TokenTable, Verdict, new_matcher
from tonnage.text.tokenizer.base import Tokenizer

PARAM = "structured_outputs"

# Allowances, measured with llguidance 1.9.
_STATE_BYTES = 800  # of the lexer, which makes its states as it meets them
_HISTORY_BYTES_PER_TOKEN = 192  # of the parser, which keeps a row of items for each lexeme; this covers short rows
_ITEM_BYTES = 8
_ITEMS_PER_PROPERTY = 5

_FIRST_STATES, _MAX_STATES = 2048, 65536
_RENEWAL_TOKENS = 64  # a lexer that fills up again within so many tokens is too small
_FIRST_ROW_ITEMS = 32
_HISTORY_STEP_BYTES = 256 * KIB  # a sequence's long rows start with this much, and lease as much again at a time

# A request's grammar may take this much of the engine's thread for each token, and save up to a second of it.
_TOKEN_SECONDS = 0.002
_SECONDS_PER_VOCABULARY_TOKEN = 1e-7
_SECONDS_PER_PROPERTY = 1e-5
_MAX_SAVED_SECONDS = 1.0


class GrammarVocabulary(NamedTuple):
    """How llguidance's tables of the vocabulary are built. It is the same for all of an engine's grammars."""

    size: int
    special_ids: frozenset[int]
    is_sliced: bool  # with the larger tables that make a mask inside a bounded string twenty times as quick


class Grammar(NamedTuple):
    """One request's grammar, which has passed its trial, as plain data."""

    vocabulary: GrammarVocabulary
    verdict: Verdict
    is_custom: bool  # Lark or GBNF, whose parser rows can grow with the output

    @property
    def kept_bytes(self) -> int:
        """Of a matcher at its start, with the definition."""
        return self.verdict.kept_bytes + 4 * len(self.verdict.definition)

    @property
    def request_bytes(self) -> int:
        """What the request holds besides its sequences' room, which lies idle while the grammar compiles."""
        return max(self.kept_bytes, self.verdict.peak_bytes - self.seq_bytes(0))

    def seq_bytes(self, max_tokens: int) -> int:
        """For one sequence while it runs: a lexer of its own, its parser's history, and copies of its mask."""
        growing_bytes = _FIRST_STATES * _STATE_BYTES + _HISTORY_STEP_BYTES + max_tokens * _HISTORY_BYTES_PER_TOKEN
        return self.kept_bytes + growing_bytes + self.vocabulary.size // 2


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
class CompiledGrammar:
    """One request's compiled grammar, which its sequences share."""

    vocabulary: Any  # llguidance's
    definition: str
    matcher: Any  # at the start; its copies share one lexer
    width: int  # of its widest schema
    is_custom: bool
    row_items: int  # the matcher's limit
    allowance: CpuAllowance


class GrammarCompiler:
    """The compiler of grammars. Safe to call from several threads; nearly all of its time is spent without the GIL."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: Any = None
        self._vocabulary_lock = threading.Lock()

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        with self._vocabulary_lock:
            self._vocabulary = self._vocabulary or self._load_vocabulary(grammar.vocabulary)
        verdict = grammar.verdict
        row_items = max(_FIRST_ROW_ITEMS, verdict.width * _ITEMS_PER_PROPERTY) if grammar.is_custom else MAX_ROW_ITEMS
        # A sequence's room for a matcher of its own lies idle until the shared lexer is full, so that lexer may use it.
        states = _FIRST_STATES + verdict.kept_bytes // _STATE_BYTES
        matcher = new_matcher(self._vocabulary, verdict.definition, states, row_items)
        if verdict.kept_bytes > MIB:
            return_free_memory()
        if matcher.is_error() and not (_has_full_lexer(matcher) or _has_full_row(matcher)):
            raise refusal(matcher.get_error())
        allowance = CpuAllowance(grammar.vocabulary.size, verdict.width)
        return CompiledGrammar(
            self._vocabulary, verdict.definition, matcher, verdict.width, grammar.is_custom, row_items, allowance
        )

    def _load_vocabulary(self, wanted: GrammarVocabulary) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        table = TokenTable(list(map(self._tokenizer.token_bytes, range(wanted.size))), sorted(wanted.special_ids))
        vocabulary = LLTokenizer(TokenizerWrapper(table), slices=None if wanted.is_sliced else [])
        table.tokens.clear()
        return_free_memory()
        return vocabulary


class GrammarConstraint:
    """One sequence's grammar matcher, within bounds on memory and time.

    llguidance does not tell what a matcher holds, but it enforces limits on lexer states and on the items of a parser
    row. So a matcher starts with low limits, and one that reaches a limit is made anew, with more leased if need be.
    """

    def __init__(self, grammar: CompiledGrammar, stop_token_ids: Collection[int], grow: Callable[[int], bool]) -> None:
        """`grow` asks for so many more bytes of the reserve, and returns whether it got them."""
        self._grammar: CompiledGrammar | None = replace(grammar, matcher=None)  # a renewal must free the shared lexer
        self._matcher = grammar.matcher.deep_copy()
        self._stop_token_ids = list(stop_token_ids)
        self._grow = grow
        self._history_bytes = _HISTORY_STEP_BYTES
        self._states, self._row_items = _FIRST_STATES, grammar.row_items
        self._spare_history_bytes = _HISTORY_STEP_BYTES
        self._tokens = array("i")
        self._renewed_at: int | None = None
        self._failure = ""

    def mask(self) -> TokenMask:
        """After a failure it allows token 0, and `accept` then raises."""
        grammar = self._grammar
        assert grammar
        if grammar.allowance.seconds < 0:
            self._failure = (
                f"it takes more than {grammar.allowance.token_seconds * 1000:.0f} ms a token, which would hold up "
                "other requests; make it less ambiguous, and repeat with * or + in place of recursion"
            )
            return mask_of([0])
        with grammar.allowance.spending():
            bits = self._matcher.compute_bitmask()
            while self._renew(grammar):
                bits = self._matcher.compute_bitmask()
        words, end = np.frombuffer(bytearray(bits), np.uint32), grammar.vocabulary.vocab_size - 1
        if has_token(words.view(np.int32), end):  # the id after the last stands for the stop tokens
            words[end // 32] ^= 1 << end % 32
            for token in self._stop_token_ids:
                words[token // 32] |= 1 << token % 32
        if self._matcher.is_error() or not words.any():
            self._failure = self._matcher.get_error() or "no token of the vocabulary continues it"
            return mask_of([0])
        return words.view(np.int32)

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

    def _lease_history(self, grammar: CompiledGrammar, token: int) -> str:
        """Lease the long rows that the token may have added. Returns why that failed, if it did.

        In a custom grammar each byte may end a lexeme. Elsewhere a row is long only before a key, an item or a tag.
        """
        text = grammar.vocabulary.decode_bytes([token])
        if grammar.is_custom:
            items = len(text) * self._row_items
        else:
            items = sum(map(text.count, b"{[,<")) * grammar.width * _ITEMS_PER_PROPERTY
        self._spare_history_bytes -= items * _ITEM_BYTES
        while self._spare_history_bytes < 0:
            if not self._grow(_HISTORY_STEP_BYTES):
                fix = "repeat with * or + in place of right recursion" if grammar.is_custom else "list fewer properties"
                need = f"its parser needs more than the {format_bytes(self._history_bytes)} that the reserve can spare"
                return f"{need}; {fix}, or raise --memory-limit"
            self._history_bytes += _HISTORY_STEP_BYTES
            self._spare_history_bytes += _HISTORY_STEP_BYTES
        return ""

    def _renew(self, grammar: CompiledGrammar) -> bool:
        """Returns whether the matcher had reached a limit, and there is now a new one."""
        if _has_full_row(self._matcher) and self._row_items < MAX_ROW_ITEMS:
            self._row_items = min(2 * self._row_items, MAX_ROW_ITEMS)
        elif _has_full_lexer(self._matcher):
            since = _RENEWAL_TOKENS if self._renewed_at is None else len(self._tokens) - self._renewed_at
            if since < _RENEWAL_TOKENS and not self._grow_lexer() and since == 0:
                return False
            self._renewed_at = len(self._tokens)
        else:
            return False
        self._matcher = None
        self._matcher = new_matcher(grammar.vocabulary, grammar.definition, self._states, self._row_items)
        self._matcher.consume_tokens(self._tokens.tolist())
        return True

    def _grow_lexer(self) -> bool:
        if self._states == _MAX_STATES or not self._grow(self._states * _STATE_BYTES):
            return False
        self._states *= 2
        return True


def _has_full_lexer(matcher: Any) -> bool:
    """If it fills up in the middle of a token that it had allowed, the token is blamed."""
    return any(words in matcher.get_error() for words in ("too many states", "fails parse"))


def _has_full_row(matcher: Any) -> bool:
    return "Current row has" in matcher.get_error()


def refusal(error: str) -> InputError:
    return InputError(f"the grammar cannot be used: {_tidy(error)}", PARAM)


def _tidy(error: str) -> str:
    return error.removesuffix("<non-verbose/>").strip()[:1000]
