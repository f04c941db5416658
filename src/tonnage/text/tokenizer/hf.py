"""A tokenizer in Hugging Face's formats, run by the `tokenizers` library."""

import contextlib
import os
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import tokenizers

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.text_files import read_text
from tonnage.text.control_tokens import LITERAL_MARK
from tonnage.text.tokenizer.base import REPLACEMENT, PairFraming, Tokenizer, utf8_bytes
from tonnage.text.tokenizer.byte_tokens import byte_level_bytes, fallback_byte
from tonnage.text.tokenizer.config import TokenizerConfig
from tonnage.text.tokenizer.vocabularies import build_backend
from tonnage.text.tokenizer.wordpiece import build_wordpiece

# Its thread pool would compete with the kernels for cores, and give each thread a heap of its own.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


class HfTokenizer(Tokenizer):
    """A tokenizer that the `tokenizers` library runs."""

    class_name = "PreTrainedTokenizerFast"

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            backend.model._resize_cache(0)  # the word cache grows with users' text, to tens of MiB
        self.backend = backend
        self.set_pre_tokenizer(backend.pre_tokenizer)
        self.special_tokens = dict(special_tokens)
        self.special_ids = frozenset(id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special)
        self.vocab_size = backend.get_vocab_size()
        framed = backend.encode("a")
        added = framed.special_tokens_mask
        start = added.index(0) if 0 in added else len(added)
        stop = start + added.count(0)
        self.framing = (framed.ids[:start], framed.ids[stop:])
        self._anchor = framed.ids[start:stop]
        self._anchor_chars = len(self.decode(self._anchor))

    @classmethod
    def load(cls, files: ModelFiles) -> Self:
        config = TokenizerConfig(files)
        if backend := _read_tokenizer_json(files):
            config.apply_to(backend)
        else:
            backend = build_wordpiece(files, config) or build_backend(files, config)
        config.add_tokens_to(backend)
        backend.encode_special_tokens = config.splits_special_tokens
        side = config.truncation_side(backend)
        tokenizer = cls(backend, config.named_tokens)
        tokenizer.truncation_side = side
        return tokenizer

    @classmethod
    def blank(cls) -> Self:
        """For `--skip-tokenizer-init`: it refuses to encode, and decodes everything to nothing."""
        return cls(tokenizers.Tokenizer(tokenizers.models.BPE()), {})

    def set_pre_tokenizer(self, own: tokenizers.pre_tokenizers.PreTokenizer | None) -> None:
        """Pre-tokenizers run after the search for added tokens. So a mark hides a token from it, and is dropped."""
        unmark = tokenizers.pre_tokenizers.Split(LITERAL_MARK, "removed")
        self.backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([unmark] if own is None else [unmark, own])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> "array[int]":
        if not self.vocab_size:
            raise InputError("--skip-tokenizer-init leaves no tokenizer: send token ids, not text", "prompt")
        utf8_bytes(text)
        # Unlike `encode`, this releases the GIL.
        return array("i", self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(tokens, skip_special_tokens)
        return text

    def token_id(self, name: str) -> int | None:
        token: int | None = self.backend.token_to_id(name)
        return token

    def token_name(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def token_text(self, token: int) -> str:
        return self.decode([*self._anchor, token])[self._anchor_chars :]

    def token_bytes(self, token: int) -> bytes:
        text, name = self.token_text(token), self.token_name(token)
        partial = (fallback_byte(name) or byte_level_bytes(name)) if REPLACEMENT in text else None
        return partial or text.encode()

    @property
    def added_tokens(self) -> Mapping[str, bool]:
        return {token.content: token.special for token in self.backend.get_added_tokens_decoder().values()}

    @cached_property
    def pair_framing(self) -> PairFraming:
        framed, length = self.backend.encode("a", "a"), len(self._anchor)
        own = [index for index, is_added in enumerate(framed.special_tokens_mask) if not is_added]
        if not own:
            return super().pair_framing
        ids, types, first_stop = framed.ids, framed.type_ids, own[length - 1] + 1
        second_from = types.index(1) - first_stop if 1 in types else None
        return PairFraming(ids[: own[0]], ids[first_stop : own[length]], ids[own[-1] + 1 :], second_from)


def _read_tokenizer_json(files: ModelFiles) -> tokenizers.Tokenizer | None:
    if (path := files.path("tokenizer.json")) is None:
        return None
    with contextlib.suppress(Exception):  # plain UTF-8 needs no copy as a string, which takes five times its size
        return tokenizers.Tokenizer.from_file(str(path))
    source = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer: {error}") from None
