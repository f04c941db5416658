"""The tokenizer in a GGUF file's metadata: byte-level BPE, or SentencePiece's kind.

What the file does not record is done as llama.cpp does it, even where the original's tokenizer.json differs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_model import GgufModel
from tonnage.models.common.config import Config
from tonnage.text.tokenizer import word_patterns as words
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.byte_tokens import SPACE_MARK
from tonnage.text.tokenizer.config import sentencepiece_decoder
from tonnage.text.tokenizer.hf import HfTokenizer
from tonnage.text.tokenizer.vocabularies import bpe_model, byte_level, frame, implied_merges

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # the types of tokens
_ADDED = (_UNKNOWN, _CONTROL, _USER_DEFINED)  # those that are found in a text before it is split into words
_ELSEWHERE = "name a model that has its tokenizer with --tokenizer"
# A file keeps one EOS token of those that the original's generation config lists. These are the families' others.
_END_OF_TURN = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
# These end a turn only as control tokens: in Qwen's and Gemma's vocabularies, </s> is a tag of HTML.
_END_OF_TURN_IF_CONTROL = ("</s>", "<|end|>")
# Gemma 4's control tokens that the converter marks as ordinary, so that llama.cpp prints them.
_PRINTED_CONTROLS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"}
_PRINTED_CONTROLS |= {'<|"|>'}


class _PreTokenizer(NamedTuple):
    """What llama.cpp's name for a pre-tokenizer stands for."""

    words: str | None = None  # or else GPT-2's pattern
    splits_digits: bool = False  # before the pattern is applied
    ignore_merges: bool = False  # a word that is a token stays whole
    adds_bos: bool = False


_PRE_TOKENIZERS = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"),
        _PreTokenizer(words.LLAMA3_WORDS, ignore_merges=True, adds_bos=True),
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _PreTokenizer(words.LLAMA3_WORDS)),  # SmolLM3 and Phi-4
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer(splits_digits=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer(words.QWEN2_WORDS)),
    "tekken": _PreTokenizer(words.TEKKEN_WORDS, ignore_merges=True, adds_bos=True),
    "qwen35": _PreTokenizer(words.QWEN3_5_WORDS),
    "gpt-4o": _PreTokenizer(words.O200K_WORDS),
    "gpt-2": _PreTokenizer(),
}


class _Vocabulary:
    """The keys under `tokenizer.ggml.`, checked."""

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self.name, self.config = name, Config(metadata, name)
        self.tokens: list[str] = self.items("tokens", str)
        self.types: list[int] = self.items("token_type", int, len(self.tokens))
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        if len(self.ids) < len(self.tokens):
            raise InputError(f"{name} has a token twice in its vocabulary: {_ELSEWHERE}")

    def items(self, key: str, kind: type | tuple[type, ...], length: int | None = None) -> list[Any]:
        """All the items of an array have one type."""
        items = self.config.values.get(_KEY + key)
        if not (isinstance(items, list) and items and isinstance(items[0], kind) and length in (None, len(items))):
            raise InputError(f"{self.name} has no valid {_KEY}{key}: {_ELSEWHERE}")
        return items

    def merges(self) -> list[tuple[str, str]]:
        """As the vocabulary's own strings, since copies would take tens of MiB."""
        tokens, ids = self.tokens, self.ids
        pairs = (merge.partition(" ") for merge in self.items("merges", str))
        try:
            return [(tokens[ids[left]], tokens[ids[right]]) for left, _, right in pairs]
        except KeyError as error:
            raise InputError(f"{self.name} merges {error!s:.80}, which is no token: {_ELSEWHERE}") from None

    def named_tokens(self) -> dict[str, str]:
        """Files give -1 or 0 for a padding or unknown token that the model lacks, and Llama 3's token 0 is "!"."""
        named, last = {}, len(self.tokens) - 1
        for name in ("bos", "eos"):
            if self.config.has(key := f"{_KEY}{name}_token_id"):
                named[f"{name}_token"] = self.tokens[self.config.get_int(key, minimum=0, maximum=last)]
        for theirs, ours in (("unknown", "unk_token"), ("padding", "pad_token")):
            token = self.config.values.get(f"{_KEY}{theirs}_token_id")
            if isinstance(token, int) and 0 <= token <= last and self.types[token] in _ADDED:
                named[ours] = self.tokens[token]
        return named


def gguf_tokenizer(model: GgufModel) -> HfTokenizer:
    kind = model.metadata.get(f"{_KEY}model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise InputError(f"{model.name}: {_KEY}model is {kind!r:.80}, and not gpt2, llama or gemma4: {_ELSEWHERE}")
    vocabulary = _Vocabulary(model.name, model.metadata_with_vocabulary())
    config, named = vocabulary.config, vocabulary.named_tokens()
    if kind == "gpt2":
        pre = _pre_tokenizer(model, vocabulary)
        backend, adds_bos = _byte_level(vocabulary, pre), pre.adds_bos
    else:
        backend, adds_bos = _sentencepiece(vocabulary, has_merges=kind == "gemma4"), True

    controls = {*named.values(), *_END_OF_TURN, *(_PRINTED_CONTROLS if kind == "gemma4" else ())}
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=token_type != _USER_DEFINED or token in controls)
            for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if token_type in _ADDED or token in controls
        ]
    )
    # The first files of Gemma 4 say that it takes no BOS. It does, and llama.cpp adds one too.
    adds_bos = kind == "gemma4" or config.get_bool(f"{_KEY}add_bos_token", adds_bos)
    before = [named["bos_token"]] if adds_bos and "bos_token" in named else []
    after = [named["eos_token"]] if config.get_bool(f"{_KEY}add_eos_token", False) and "eos_token" in named else []
    frame(backend, model.name, before, after)
    return HfTokenizer(backend, named)


def end_of_turn_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a GGUF model's reply, besides those that its metadata names."""
    special = tokenizer.special_ids_by_name
    names = [name for name in (*_END_OF_TURN, *_END_OF_TURN_IF_CONTROL) if name in special]
    if "<|return|>" in names and "<|end|>" in names:  # in gpt-oss, <|end|> ends only one message of a turn
        names.remove("<|end|>")
    return [special[name] for name in names]


def _pre_tokenizer(model: GgufModel, vocabulary: _Vocabulary) -> _PreTokenizer:
    name = model.metadata.get(f"{_KEY}pre")
    if name in (None, "default"):  # as in files from before May 2024
        if model.metadata.get("general.architecture") == "qwen2":
            name = "qwen2"
        elif ("<|begin_of_text|>", _CONTROL) in zip(vocabulary.tokens, vocabulary.types, strict=True):
            name = "llama-bpe"
    if not isinstance(name, str) or name not in _PRE_TOKENIZERS:
        raise InputError(
            f"{model.name}: {_KEY}pre is {name!r:.80}, so Tonnage does not know how its text is split into words: "
            f"{_ELSEWHERE}. It knows {', '.join(_PRE_TOKENIZERS)}"
        )
    return _PRE_TOKENIZERS[name]


def _byte_level(vocabulary: _Vocabulary, pre: _PreTokenizer) -> tokenizers.Tokenizer:
    model = bpe_model(vocabulary.name, vocabulary.ids, vocabulary.merges(), ignore_merges=pre.ignore_merges)
    backend = byte_level(model, pre.words)
    if pre.splits_digits:
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    return backend


def _sentencepiece(vocabulary: _Vocabulary, *, has_merges: bool) -> tokenizers.Tokenizer:
    """As in llama.cpp, one that adds a space before a text also adds one after each special token."""
    tokens, types, config = vocabulary.tokens, vocabulary.types, vocabulary.config
    config.require_usual({f"{_KEY}remove_extra_whitespaces": False}, _ELSEWHERE)
    if has_merges:
        merges = vocabulary.merges()
    else:
        scores = vocabulary.items("scores", (int, float), len(tokens))
        ordinary = {token: score for token, score, kind in zip(tokens, scores, types, strict=True) if kind == _NORMAL}
        merges = implied_merges(sorted(ordinary, key=ordinary.__getitem__, reverse=True), ordinary)
    unknown = {"unk_token": tokens[types.index(_UNKNOWN)], "fuse_unk": True} if _UNKNOWN in types else {}
    backend = tokenizers.Tokenizer(bpe_model(vocabulary.name, vocabulary.ids, merges, byte_fallback=True, **unknown))
    adds_space = config.get_bool(f"{_KEY}add_space_prefix", not has_merges)
    prefix = [normalizers.Prepend(SPACE_MARK)] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    backend.decoder = sentencepiece_decoder(adds_space)
    return backend
