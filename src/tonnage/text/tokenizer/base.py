"""The tokenizer interface, whichever library is behind it."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from tonnage.core.errors import InputError

REPLACEMENT = "\ufffd"  # what bytes decode to when they are not a whole character


class PairFraming(NamedTuple):
    """The special tokens around two texts that make one prompt."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_from: int | None  # how many of `between` belong to the first text; None if the texts are not told apart


class Tokenizer(ABC):
    """A tokenizer. Safe to use from several threads."""

    class_name: str  # of the class that transformers or vLLM would use
    vocab_size: int
    special_tokens: Mapping[str, str]  # from names like `eos_token` to their text
    special_ids: frozenset[int]
    framing: tuple[list[int], list[int]]  # the ids that `add_special_tokens` puts before and after a text
    truncation_side: Literal["left", "right"] = "right"  # where a pooling model's input is cut, unless a request says

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = True) -> "array[int]":
        """Encode at one go. For text of unknown size, see `long_text`."""

    @abstractmethod
    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str: ...

    @abstractmethod
    def token_id(self, name: str) -> int | None: ...

    @abstractmethod
    def token_name(self, token: int) -> str:
        """The token as the vocabulary spells it. A model's embedding table may be padded with ids that have none."""

    @abstractmethod
    def token_text(self, token: int) -> str:
        """The token as it reads inside a text. Decoded alone, it would lose its space in SentencePiece models."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """The token's bytes, which may be only a part of a character."""

    @property
    def added_tokens(self) -> Mapping[str, bool]:
        """The tokens that are matched in a text by their spelling, and whether each is special."""
        return {}

    @cached_property
    def pair_framing(self) -> PairFraming:
        return PairFraming(self.framing[0], [], self.framing[1], None)

    @cached_property
    def special_ids_by_name(self) -> Mapping[str, int]:
        return {self.token_name(token): token for token in self.special_ids}

    def special_id(self, name: str) -> int | None:
        """The id of `eos_token`, `bos_token` and the like, where the model has one."""
        return self.token_id(self.special_tokens[name]) if name in self.special_tokens else None


def utf8_bytes(text: str, param: str = "prompt") -> int:
    """The text's size. JSON can spell half a surrogate pair, which is no character and has none."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        raise InputError(f"{param} is not valid Unicode: it holds the lone surrogate {half}", param) from None
