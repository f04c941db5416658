"""The tokenizer that `get_tokenizer()` returns: transformers' interface, whose common part needs no import of it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tonnage.core.errors import InputError
from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import Chat
from tonnage.text.tokenizer.base import Tokenizer


class Encoded(dict[str, Any]):
    """The result of calling the tokenizer, like transformers' BatchEncoding."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class HfStyleTokenizer:
    """The engine's tokenizer, with transformers' interface. What it lacks goes to transformers' own tokenizer."""

    def __init__(self, tokenizer: Tokenizer, template: Chat, name: str, model_max_length: int, **loading: Any) -> None:
        """`loading` are keywords for transformers' `from_pretrained`."""
        self._loading = loading
        self._tokenizer = tokenizer
        self._template = template
        self.name_or_path = name
        self.model_max_length = model_max_length
        self.vocab_size = tokenizer.vocab_size
        self.chat_template = template.source
        self.special_tokens_map = named = dict(tokenizer.special_tokens)
        self.all_special_ids = sorted(tokenizer.special_ids)
        self.all_special_tokens = [tokenizer.token_name(token) for token in self.all_special_ids]
        self.bos_token, self.bos_token_id = named.get("bos_token"), tokenizer.special_id("bos_token")
        self.eos_token, self.eos_token_id = named.get("eos_token"), tokenizer.special_id("eos_token")
        self.pad_token, self.pad_token_id = named.get("pad_token"), tokenizer.special_id("pad_token")
        self.unk_token, self.unk_token_id = named.get("unk_token"), tokenizer.special_id("unk_token")

    def __len__(self) -> int:
        return self.vocab_size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return getattr(self._full, name)
        except InputError as error:
            raise AttributeError(f"{name}: {error}") from None

    def __call__(self, text: Any, add_special_tokens: bool = True, **others: Any) -> Any:
        if others:
            return self._full(text, add_special_tokens=add_special_tokens, **others)
        texts = [text] if isinstance(text, str) else text
        return _encoded([self.encode(each, add_special_tokens) for each in texts], not isinstance(text, str))

    def encode(self, text: str, add_special_tokens: bool = True, **others: Any) -> Any:
        if others:
            return self._full.encode(text, add_special_tokens=add_special_tokens, **others)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).tolist()

    def tokenize(self, text: str) -> list[str]:
        return [self._tokenizer.token_name(token) for token in self.encode(text, add_special_tokens=False)]

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        tokens = [int(token) for token in token_ids] if isinstance(token_ids, Iterable) else [token_ids]
        return self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def batch_decode(self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(tokens, skip_special_tokens) for tokens in sequences]

    def get_vocab(self) -> dict[str, int]:
        return {name: token for token in range(self.vocab_size) if (name := self._tokenizer.token_name(token))}

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str]:
        name = self._tokenizer.token_name
        return [name(token) for token in ids] if isinstance(ids, Iterable) else name(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        found = self._tokenizer.token_id(tokens)
        return self.unk_token_id if found is None else found

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Text or token ids for one conversation, or a list of them for a list of conversations."""
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        prompts = [
            self._template.render(
                ChatInput(
                    messages, tools, documents, add_generation_prompt, continue_final_message, chat_template, kwargs
                )
            )
            for messages in (conversation if is_batch else [conversation])
        ]
        if not tokenize:
            texts = [each if isinstance(each, str) else self.decode(each) for each in prompts]
            return texts if is_batch else texts[0]
        batch = [self.encode(each, False) if isinstance(each, str) else list(each) for each in prompts]
        encoded = _encoded(batch, is_batch)
        return encoded if return_dict else encoded.input_ids

    @functools.cached_property
    def _full(self) -> Any:
        """transformers' own tokenizer. It is loaded on first use, as it takes seconds and memory outside the plan."""
        try:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(self.name_or_path, trust_remote_code=False, **self._loading)
        except (ImportError, OSError, ValueError) as error:
            raise InputError(f"this needs transformers' own tokenizer, which did not load: {error}") from None


def _encoded(batch: list[list[int]], is_batch: bool) -> Encoded:
    masks = [[1] * len(tokens) for tokens in batch]
    return Encoded(input_ids=batch if is_batch else batch[0], attention_mask=masks if is_batch else masks[0])
