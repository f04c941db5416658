"""tokenizer_config.json and its older companions: the tokenizer's class, its settings and its added tokens."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from tonnage.core.model_files import ModelFiles

_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig:
    def __init__(self, files: ModelFiles) -> None:
        self.values = (files.json("special_tokens_map.json") or {}) | _stated(files.json("tokenizer_config.json") or {})
        self.class_name = str(self.values.get("tokenizer_class", "")).removesuffix("Fast")
        named = {name: _content(value) for name, value in self.values.items() if name.endswith("_token")}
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
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_tokens([token for _, token in sorted(self._added.items()) if token.content not in known])
        unmarked = (text for text in self._special if text not in known and text not in self.added_ids)
        backend.add_special_tokens([text for text in unmarked if backend.token_to_id(text) is not None])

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


def _stated(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _content(token: object) -> str | None:
    """A token is written as its text, or as an object with the text and its traits."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
