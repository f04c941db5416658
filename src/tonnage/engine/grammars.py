"""Grammars, compiled by llguidance into the constraints that jobs carry. The library loads with the first one."""

import hashlib
import json
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.heap import return_free_memory
from tonnage.core.sizes import KIB, MIB, format_bytes
from tonnage.engine.reserve import Lease, Reserve
from tonnage.text.grammar_trial import CHILD_BYTES, TokenTable, Verdict, definition, new_matcher, try_grammar
from tonnage.text.lark import GrammarSource
from tonnage.text.tokenizer import Tokenizer

PARAM = "structured_outputs"
MAX_GRAMMAR_CHARS = 512 * KIB

# Allowances, measured with llguidance 1.9.
_LIBRARY_BYTES = 8 * MIB
_TABLE_BYTES_PER_TOKEN = 176
_SLICED_TABLE_BYTES_PER_TOKEN = 440  # with the tables that make a mask inside a bounded string twenty times as quick
_STATE_BYTES = 800  # of the lexer, which makes its states as it meets them
_HISTORY_BYTES_PER_TOKEN = 192

_FIRST_STATES, _MOST_STATES = 2048, 65536
_RENEWAL_TOKENS = 64  # a lexer that fills up again within so many tokens is too small
_MOST_TRIAL_BYTES = 64 * MIB
_REMEMBERED_VERDICTS = 256


@dataclass(frozen=True)
class Grammar:
    vocabulary: Any
    text: str
    matcher: Any  # at the start; its copies share one lexer
    kept_bytes: int

    def job_bytes(self, max_tokens: int) -> int:
        """For one job while it runs: a lexer of its own, its parser's history, and the allowed tokens as ids."""
        growing_bytes = _FIRST_STATES * _STATE_BYTES + max_tokens * _HISTORY_BYTES_PER_TOKEN
        return self.kept_bytes + growing_bytes + 4 * int(self.vocabulary.vocab_size)


class GrammarCompiler:
    """For one thread at a time. Nearly all of its time is spent in a child process, or without the GIL."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], reserve: Reserve, output: Reserve
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._special_ids = sorted(token for token in tokenizer.special_ids.union(eos_ids) if token < vocab_size)
        self._reserve = reserve
        self._output = output
        self._vocabulary: Any = None
        self._verdicts: dict[bytes, Verdict] = {}

    def compile(self, source: GrammarSource) -> Grammar:
        if not self._tokenizer.vocab_size:
            raise InputError("structured output needs a tokenizer, and --skip-tokenizer-init loads none", PARAM)
        if (chars := sum(map(len, source))) > MAX_GRAMMAR_CHARS:
            raise InputError(f"the grammar has {chars:,} characters, and the limit is {MAX_GRAMMAR_CHARS:,}", PARAM)
        verdict = self._verdict(source)
        if verdict.error:
            raise _refusal(verdict.error)
        self._vocabulary = self._vocabulary or self._load_vocabulary()
        with self._reserve.lease(verdict.peak_bytes, PARAM):
            text = definition(*source)
            matcher = new_matcher(self._vocabulary, text, _FIRST_STATES)
            if verdict.kept_bytes > MIB:
                return_free_memory()
        if matcher.is_error() and not _has_full_lexer(matcher):
            raise _refusal(matcher.get_error())
        return Grammar(self._vocabulary, text, matcher, verdict.kept_bytes + 4 * len(text))

    def _verdict(self, source: GrammarSource) -> Verdict:
        key = hashlib.blake2b(json.dumps(source).encode(), digest_size=16).digest()
        if (verdict := self._verdicts.pop(key, None)) is None:
            limit_bytes = min(_MOST_TRIAL_BYTES, max(3 * MIB, self._reserve.capacity_bytes // 2 - CHILD_BYTES))
            if CHILD_BYTES + limit_bytes > self._reserve.capacity_bytes:
                raise _no_room(CHILD_BYTES + limit_bytes, "to compile a grammar")
            special = {token: self._tokenizer.token_name(token) for token in self._special_ids}
            with self._reserve.lease(CHILD_BYTES + limit_bytes, PARAM):
                verdict = try_grammar(source, self._vocab_size, special, limit_bytes)
        if not verdict.error:
            self._verdicts[key] = verdict
            if len(self._verdicts) > _REMEMBERED_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def _load_vocabulary(self) -> Any:
        """Its tables stay, so they are taken out of the room for output, of which some must remain."""
        room_bytes = self._output.capacity_bytes
        table_bytes = _LIBRARY_BYTES + self._vocab_size * _SLICED_TABLE_BYTES_PER_TOKEN
        if not (is_sliced := table_bytes <= room_bytes // 2):
            table_bytes = _LIBRARY_BYTES + self._vocab_size * _TABLE_BYTES_PER_TOKEN
        if table_bytes > room_bytes * 3 // 4:
            raise _no_room(table_bytes, "for this vocabulary")
        self._output.set_aside(table_bytes)
        from llguidance import LLTokenizer, TokenizerWrapper

        table = TokenTable(list(map(self._tokenizer.token_bytes, range(self._vocab_size))), self._special_ids)
        vocabulary = LLTokenizer(TokenizerWrapper(table), slices=None if is_sliced else [])
        table.tokens.clear()
        return_free_memory()
        return vocabulary


class GrammarConstraint:
    """One job's place in its grammar. A lexer that is full is made anew, so that its memory stays bounded."""

    def __init__(self, grammar: Grammar, stop_token_ids: Collection[int], growth: Lease) -> None:
        self._vocabulary, self._text = grammar.vocabulary, grammar.text
        self._matcher = grammar.matcher.deep_copy()
        self._stop_token_ids = list(stop_token_ids)
        self._growth = growth
        self._states = _FIRST_STATES
        self._tokens = array("i")
        self._renewed_at: int | None = None
        self._failure = ""

    def allowed(self) -> NDArray[np.int32]:
        """After a failure it allows token 0, and `accept` then raises."""
        bits = self._matcher.compute_bitmask()
        while self._renew():
            bits = self._matcher.compute_bitmask()
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=self._vocabulary.vocab_size, bitorder="little")
        if mask[-1]:
            mask[self._stop_token_ids] = 1
        allowed = np.flatnonzero(mask[:-1].view(bool)).astype(np.int32)
        if self._matcher.is_error() or not len(allowed):
            self._failure = self._matcher.get_error() or "no token of the vocabulary continues it"
            return np.zeros(1, np.int32)
        return allowed

    def accept(self, token: int) -> bool:
        if not self._failure and token not in self._stop_token_ids:
            self._tokens.append(token)
            self._matcher.consume_token(token)
            while self._renew():
                pass
            self._failure = self._matcher.get_error()
        if self._failure:
            raise InputError(f"the grammar could not be followed: {_tidy(self._failure)}", PARAM)
        return bool(self._matcher.is_stopped())

    def close(self) -> None:
        self._matcher, self._text = None, ""

    def _renew(self) -> bool:
        """Returns whether the lexer was full, and there is now a new one."""
        if not _has_full_lexer(self._matcher):
            return False
        since = _RENEWAL_TOKENS if self._renewed_at is None else len(self._tokens) - self._renewed_at
        if since < _RENEWAL_TOKENS and not self._grow() and since == 0:
            return False
        self._renewed_at, self._matcher = len(self._tokens), None
        self._matcher = new_matcher(self._vocabulary, self._text, self._states)
        self._matcher.consume_tokens(self._tokens.tolist())
        return True

    def _grow(self) -> bool:
        if self._states == _MOST_STATES:
            return False
        try:
            self._growth.resize(self._growth.amount + self._states * _STATE_BYTES)
        except (OverloadedError, InputError):
            return False
        self._states *= 2
        return True


def _has_full_lexer(matcher: Any) -> bool:
    """If it fills up in the middle of a token that it had allowed, the token is blamed."""
    return any(words in matcher.get_error() for words in ("too many states", "fails parse"))


def _no_room(size_bytes: int, purpose: str) -> InputError:
    need = f"structured output needs {format_bytes(size_bytes)} {purpose}"
    return InputError(f"{need}, which the plan's reserve cannot spare: raise --memory-limit", PARAM)


def _refusal(error: str) -> InputError:
    return InputError(f"the grammar cannot be used: {_tidy(error)}", PARAM)


def _tidy(error: str) -> str:
    return error.removesuffix("<non-verbose/>").strip()[:1000]
