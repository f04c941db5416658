"""The guard that keeps text like `<|im_start|>` in a message from becoming that token, and forging a turn.

Before a conversation is rendered, a mark is put after the first character of each control token that its text spells.
The tokenizer then finds no such token there, and drops the mark. What the template writes itself has no marks.
"""

import bisect
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

# Digits come through a template's filters, JSON and a tokenizer's normalizer unchanged.
LITERAL_MARK = f"{secrets.randbelow(10**24):024}"


def unmarked(text: str) -> str:
    return text.replace(LITERAL_MARK, "")


class AddedTokens:
    """The tokens that a tokenizer matches in text by their spelling. The special ones are always control tokens."""

    def __init__(self, is_special: Mapping[str, bool], mark: str) -> None:
        self.mark = mark
        self.special = frozenset(token for token, special in is_special.items() if special)
        self._tokens = sorted(token for token in is_special if len(token) > 1 and not token.isspace())
        self._known = frozenset(self._tokens)
        lengths = defaultdict(set)
        for token in self._tokens:
            lengths[token[:2]].add(len(token))
        self._lengths = {start: sorted(each, reverse=True) for start, each in lengths.items()}
        self._max_chars = max(map(len, self._tokens), default=0)
        self._first_character = re.compile("|".join({re.escape(token[0]) for token in self._tokens}) or "(?!)")

    def found_in(self, text: str) -> set[str]:
        return {self._token_at(text, match.start()) for match in self._first_character.finditer(text)} - {""}

    def escape(self, value: Any, controls: Collection[str]) -> Any:
        """A copy of a JSON value, with a mark inside each of the `controls` that its strings spell."""
        if isinstance(value, str):
            return self._escape_text(value, controls)
        if isinstance(value, Mapping):
            return {self.escape(key, controls): self.escape(item, controls) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, controls) for item in value]
        return value

    def drop_needless_marks(self, rendered: str, controls: Collection[str]) -> str:
        """A mark parts the tokens on its two sides, so it may stay only where it breaks a control token."""
        first, *others = rendered.split(self.mark)
        plain, position, pieces = "".join([first, *others]), len(first), [first]
        for piece in others:
            if position and self._token_at(plain, position - 1) in controls:
                pieces.append(self.mark)
            pieces.append(piece)
            position += len(piece)
        return "".join(pieces) if len(pieces) > 1 + len(others) else plain

    def _escape_text(self, text: str, controls: Collection[str]) -> str:
        if not self._first_character.search(text):
            return text
        end = len(text.rstrip())

        def escaped(match: re.Match[str]) -> str:
            start = match.start()
            if token := self._token_at(text, start):
                return match[0] + self.mark if token in controls else match[0]
            # The template may write the next part of the message right after this one, which could complete a token.
            is_open = end - start < self._max_chars and self._begins_token(text[start:end], controls)
            return match[0] + self.mark if is_open else match[0]

        return self._first_character.sub(escaped, text)

    def _token_at(self, text: str, start: int) -> str:
        """The longest, which is the one that the tokenizer takes; or ""."""
        for length in self._lengths.get(text[start : start + 2], ()):
            if text[start : start + length] in self._known:
                return text[start : start + length]
        return ""

    def _begins_token(self, text: str, controls: Collection[str]) -> bool:
        first, stop = bisect.bisect(self._tokens, text), bisect.bisect(self._tokens, text + "\U0010ffff")
        return bool(text) and any(self._tokens[index] in controls for index in range(first, stop))
