"""A model's tokenizer.json, with the special tokens that its other files name."""

import os
import re
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import tokenizers

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles

# Its thread pool would compete with the kernels for cores, and give each thread a heap of its own.
os.environ["TOKENIZERS_PARALLELISM"] = "false"

REPLACEMENT = "\ufffd"  # what bytes decode to when they are not a whole character

# Byte-level vocabularies spell the printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}
_ADDED_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Safe to use from several threads. `special_tokens` maps names like `eos_token` to their text."""

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            backend.model._resize_cache(0)  # the word cache grows with users' text, to tens of MiB
        self.backend = backend
        self.special_tokens = dict(special_tokens)
        self.special_ids = frozenset(id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special)
        self.vocab_size: int = backend.get_vocab_size()
        self._anchor = self.encode("a", add_special_tokens=False).tolist() if self.vocab_size else []
        self._anchor_chars = len(self.decode(self._anchor))

    @classmethod
    def load(cls, files: ModelFiles) -> Self:
        source = files.text("tokenizer.json")
        if source is None:
            raise InputError(f"{files.name} has no tokenizer.json: name a model that has one with --tokenizer")
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{files.path('tokenizer.json')} is not a tokenizer: {error}") from None
        config = files.json("tokenizer_config.json") or {}
        _add_missing_tokens(backend, config.get("added_tokens_decoder"))
        return cls(backend, _named_tokens(files.json("special_tokens_map.json") or {}) | _named_tokens(config))

    @classmethod
    def blank(cls) -> Self:
        """For `--skip-tokenizer-init`: it refuses to encode, and decodes everything to nothing."""
        return cls(tokenizers.Tokenizer(tokenizers.models.BPE()), {})

    @cached_property
    def framing(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special_tokens` puts before and after a text."""
        framed = self.backend.encode("a")
        added = framed.special_tokens_mask
        start = added.index(0) if 0 in added else len(added)
        return framed.ids[:start], framed.ids[start + added.count(0) :]

    def special_id(self, name: str) -> int | None:
        """The id of `eos_token`, `bos_token` and the like, where the model has one."""
        return self.backend.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> "array[int]":
        """Encode at one go, without the GIL. For text of unknown size, see `long_text`."""
        if not self.vocab_size:
            raise InputError("--skip-tokenizer-init leaves no tokenizer: send token ids, not text", "prompt")
        utf8_bytes(text)
        return array("i", self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(tokens, skip_special_tokens)
        return text

    def token_name(self, token: int) -> str:
        """The token as the vocabulary spells it. A model's embedding table may be padded with ids that have none."""
        return self.backend.id_to_token(token) or ""

    def token_text(self, token: int) -> str:
        """The token as it reads inside a text. Decoded alone, it would lose its space in SentencePiece models."""
        return self.decode([*self._anchor, token])[self._anchor_chars :]

    def token_bytes(self, token: int) -> bytes:
        """The token's bytes, which may be only a part of a character."""
        text, name = self.token_text(token), self.token_name(token)
        if REPLACEMENT in text:
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
            if all(char in _BYTE_OF_CHAR for char in name):
                return bytes(_BYTE_OF_CHAR[char] for char in name)
        return text.encode()


def utf8_bytes(text: str, param: str = "prompt") -> int:
    """The text's size. JSON can spell half a surrogate pair, which is no character and has none."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        raise InputError(f"{param} is not valid Unicode: it holds the lone surrogate {half}", param) from None


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _add_missing_tokens(backend: tokenizers.Tokenizer, listed: object) -> None:
    """Some fine-tunes list their new tokens in tokenizer_config.json alone."""
    if not isinstance(listed, dict):
        return
    for id_ in sorted(filter(str.isdecimal, listed), key=int):
        entry = listed[id_]
        content = entry.get("content") if isinstance(entry, dict) else None
        if isinstance(content, str) and backend.token_to_id(content) is None:
            traits = {name: bool(entry[name]) for name in _ADDED_TOKEN_FIELDS if name in entry}
            backend.add_tokens([tokenizers.AddedToken(content, **traits)])
