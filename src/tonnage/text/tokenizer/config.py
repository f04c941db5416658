"""tokenizer_config.json and its older companions: the tokenizer's class, its settings and its added tokens."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tonnage.core.files.hub import UnreachableError
from tonnage.core.files.model_files import ModelFiles
from tonnage.models.common.config import Config
from tonnage.text.tokenizer.byte_tokens import SPACE_MARK
from tonnage.text.tokenizer.word_patterns import TEKKEN_WORDS

_TOKEN_MAP = "special_tokens_map.json"
_SPACE_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "RobertaTokenizer", "XLMRobertaTokenizer", "WhisperTokenizer")
_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig:
    """A model's tokenizer settings."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._origin = files, f"tokenizer_config.json of {files.name}"
        self.values = _read_values(files)
        Config(self.values, self._origin).require_unset("fast_tokenizer_files")
        self.class_name = str(self.values.get("tokenizer_class", "")).removesuffix("Fast")
        named = {name: _content(value) for name, value in self.values.items() if name.endswith("_token")}
        own_names = self.values.get("extra_special_tokens")
        if isinstance(own_names, dict):
            named |= {name: _content(value) for name, value in own_names.items()}
        self.named_tokens = {name: text for name, text in named.items() if text is not None}
        more = self.values.get("additional_special_tokens") or self.values.get("extra_special_tokens")
        listed = [text for text in map(_content, more if isinstance(more, list) else ()) if text is not None]
        self._special = dict.fromkeys([*self.named_tokens.values(), *listed])
        self._added = self._read_added(files)

    @property
    def added_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._added.items()}

    def add_tokens_to(self, backend: tokenizers.Tokenizer) -> None:
        """Even beside a tokenizer.json: some fine-tunes list their new tokens in the config alone."""
        known = {token.content: _traits(token) for token in backend.get_added_tokens_decoder().values()}
        restates = "added_tokens_decoder" in self.values  # added_tokens.json gives no traits
        backend.add_tokens(
            [
                token
                for _, token in sorted(self._added.items())
                if token.content not in known or (restates and known[token.content] != _traits(token))
            ]
        )
        unmarked = (text for text in self._special if text not in known and text not in self.added_ids)
        backend.add_special_tokens([text for text in unmarked if backend.token_to_id(text) is not None])

    def apply_to(self, backend: tokenizers.Tokenizer) -> None:
        """As in transformers, the settings overrule the steps of a tokenizer.json whose class has such settings."""
        settings = Config(self.values, self._origin)
        is_generic = self.class_name in ("PreTrainedTokenizer", "TokenizersBackend")
        step = backend.normalizer
        if isinstance(step, normalizers.BertNormalizer) and not is_generic:
            step.lowercase = settings.get_bool("do_lower_case", bool(self.class_name) or step.lowercase)
            step.handle_chinese_chars = settings.get_bool("tokenize_chinese_chars", step.handle_chinese_chars)
            if settings.has("strip_accents") or self.class_name:
                step.strip_accents = (
                    settings.get_bool("strip_accents", False) if settings.has("strip_accents") else None
                )
        if self.class_name in _SPACE_CLASSES and settings.has("add_prefix_space"):
            _set_prefix_space(backend, settings.get_bool("add_prefix_space", False))
        if self.class_name == "LlamaTokenizer" and self._is_rebuilt_as_llama(backend):
            _set_llama_spaces(backend, settings.get_bool("add_prefix_space", True), settings.get_bool("legacy", False))
        if settings.get_bool("fix_mistral_regex", False) and backend.token_to_id("[INST]") is not None:
            steps: Any = backend.pre_tokenizer
            if isinstance(steps, pre_tokenizers.Sequence):
                steps[0] = pre_tokenizers.Split(tokenizers.Regex(TEKKEN_WORDS), "isolated")

    @property
    def splits_special_tokens(self) -> bool:
        return Config(self.values, self._origin).get_bool("split_special_tokens", False)

    def truncation_side(self, backend: tokenizers.Tokenizer) -> Literal["left", "right"]:
        saved = (backend.truncation or {}).get("direction", "right")
        sides: dict[str, Literal["left", "right"]] = {"left": "left", "right": "right"}
        return sides[Config(self.values, self._origin).get_choice("truncation_side", sides, saved)]

    def _is_rebuilt_as_llama(self, backend: tokenizers.Tokenizer) -> bool:
        """Many models name this class wrongly. transformers believes it of a SentencePiece vocabulary in a Llama."""
        model = (self._files.json("config.json") if self._files.lists("config.json") else None) or {}
        is_sentencepiece = isinstance(backend.model, models.BPE) and backend.model.byte_fallback
        return bool(is_sentencepiece and model.get("model_type", "llama") == "llama")

    def _read_added(self, files: ModelFiles) -> dict[int, tokenizers.AddedToken]:
        listed = self.values.get("added_tokens_decoder")
        if not isinstance(listed, dict):
            older = files.json("added_tokens.json") or {}
            listed = {str(id_): {"content": text, "special": text in self._special} for text, id_ in older.items()}
        return {
            int(id_): tokenizers.AddedToken(text, **{name: bool(entry[name]) for name in _TRAITS if name in entry})
            for id_, entry in listed.items()
            if id_.isdecimal() and isinstance(entry, dict) and (text := _content(entry))
        }


def _read_values(files: ModelFiles) -> dict[str, Any]:
    """As in transformers, the older special_tokens_map.json wins, but not over a config that lists its added tokens."""
    values = files.json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in values:
        return _stated(values) | _stated(files.json(_TOKEN_MAP) or {})
    with contextlib.suppress(UnreachableError):
        values = (files.json(_TOKEN_MAP) or {}) | values
    return _stated(values)


def _set_prefix_space(backend: tokenizers.Tokenizer, adds_space: bool) -> None:
    whole = backend.pre_tokenizer
    steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
    for step in steps:
        if isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = adds_space
        elif isinstance(step, pre_tokenizers.Metaspace):
            step.prepend_scheme = "always" if adds_space else "never"


def _set_llama_spaces(backend: tokenizers.Tokenizer, adds_space: bool, is_legacy: bool) -> None:
    """A legacy tokenizer also adds a space after each special token."""
    backend.normalizer = normalizers.Sequence([])
    scheme = "never" if not adds_space else "always" if is_legacy else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
    backend.decoder = sentencepiece_decoder(adds_space)


def sentencepiece_decoder(adds_space: bool) -> decoders.Decoder:
    strip = [decoders.Strip(" ", 1, 0)] if adds_space else []
    return decoders.Sequence([decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), *strip])


def _traits(token: tokenizers.AddedToken) -> list[bool]:
    return [getattr(token, name) for name in _TRAITS]


def _stated(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _content(token: object) -> str | None:
    """A token is written as its text, or as an object with the text and its traits."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
