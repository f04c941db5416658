"""Two small tokenizers, one of each common kind, and a chat template. Nothing is downloaded."""

import functools
import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tonnage.text.tokenizer.hf import HfTokenizer

BOS, EOS, START = 0, 1, 2  # the ids of <s>, </s> and <|start|>
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start|>' + message['role'] + '\n' + message['content'] + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
_SPECIALS = ["<s>", "</s>", "<|start|>"]
_CORPUS = [
    "one two three four five six seven eight nine ten",
    "Hello world, the quick brown fox jumps over the lazy dog. Is it so?\n",
    "system user assistant",
]


def _with_bos(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return backend


@functools.cache
def byte_level() -> HfTokenizer:
    """Like Llama 3's. The corpus's words are single tokens; any other character is split into its bytes."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=_SPECIALS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    return HfTokenizer(_with_bos(backend), SPECIAL_TOKENS)


@functools.cache
def sentencepiece() -> HfTokenizer:
    """Like Llama 2's: a space is part of the next token, and rare characters fall back to bytes."""
    pieces = [*_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    vocab = {piece: id_ for id_, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.add_special_tokens(_SPECIALS)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return HfTokenizer(_with_bos(backend), SPECIAL_TOKENS)


@functools.cache
def with_special(*markers: str) -> HfTokenizer:
    """The byte-level tokenizer, with more special tokens at its end."""
    backend = tokenizers.Tokenizer.from_str(byte_level().backend.to_str())
    backend.add_special_tokens(list(markers))
    return HfTokenizer(backend, SPECIAL_TOKENS)


def tokens_of(text: str) -> list[int]:
    """The byte-level tokenizer's ids, with no BOS."""
    return byte_level().encode(text, add_special_tokens=False).tolist()


def save_tokenizer(folder: Path, **config: object) -> None:
    """Write the byte-level tokenizer's files; `config` goes into tokenizer_config.json."""
    byte_level().backend.save(str(folder / "tokenizer.json"))
    values = {**SPECIAL_TOKENS, "chat_template": CHAT_TEMPLATE, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(values))
