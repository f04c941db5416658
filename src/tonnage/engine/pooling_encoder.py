"""A pooling model's input to token ids. A text that is cut keeps the special tokens around it."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tonnage.core.errors import InputError
from tonnage.engine.chat_renderer import ChatRenderer
from tonnage.engine.prompt_encoder import PromptEncoder, Side, as_mapping
from tonnage.engine.reserve import Reserve
from tonnage.engine.served_model import ServedModel
from tonnage.text.messages import ChatInput


class Pair(NamedTuple):
    """The two texts that a cross-encoder reads as one prompt."""

    query: str
    document: str


class Input(NamedTuple):
    tokens: "array[int]"
    second_text: int | None = None
    cache_salt: str | None = None


@dataclass(frozen=True)
class Tokenizing:
    add_special_tokens: bool
    keep_tokens: int | None
    cut: Side
    cache_salt: str | None  # of the inputs that have none of their own


class PoolingEncoder(PromptEncoder):
    """For the inputs of one request."""

    def __init__(self, model: ServedModel, reserve: Reserve, renderer: ChatRenderer, wishes: Tokenizing) -> None:
        super().__init__(model.tokenizer, reserve, model.config.vocab_size, model.config.max_model_len)
        self._wishes = wishes
        self._lowers = bool(model.config.pooler and model.config.pooler.lowercase)
        self._pair_renderer = renderer if model.args.chat_template else None
        self._frame = model.tokenizer.pair_framing
        self._last_query: tuple[str, array[int]] | None = None  # one query often goes with every document

    def input(self, given: Any) -> Input:
        """`given` is a prompt in any of its forms, or a pair."""
        if isinstance(given, Pair):
            if self._pair_renderer is None:
                return self._pair(given)
            # As in vLLM, a template that the user gave lays out a pair, from messages with these two roles.
            messages = [{"role": role, "content": text} for role, text in given._asdict().items()]
            given = self._pair_renderer.render(ChatInput(messages, add_generation_prompt=False))
        given = as_mapping(given)
        if isinstance(text := given.get("prompt"), str) and given.get("prompt_token_ids") is None:
            before, after = self._tokenizer.framing if self._wishes.add_special_tokens else ([], [])
            room = self._room(len(before) + len(after))
            tokens = array("i", before) + self._cut(self._text(text, room), room) + array("i", after)
            given = {**given, "prompt_token_ids": tokens}
        return self._checked(given)

    def too_long(self, length: str) -> InputError:
        return InputError(
            f"This model's maximum context length is {self._max_model_len} tokens. However, your input has {length} "
            "tokens. Split or shorten it, or set truncate_prompt_tokens to -1 to keep only what fits.",
            "input_tokens",
        )

    def _pair(self, pair: Pair) -> Input:
        """The longer text is cut first, and both alike once they are equally long, as in transformers."""
        before, between, after, second_from = self._frame
        room = self._room(len(before) + len(between) + len(after))
        if self._last_query is None or self._last_query[0] is not pair.query:
            self._last_query = pair.query, self._text(pair.query, room)
        query, document = self._last_query[1], self._text(pair.document, room)
        if room is not None:
            half = (room + (len(query) > len(document))) // 2
            query = self._cut(query, max(half, room - len(document)))
            document = self._cut(document, room - len(query))
        first = array("i", before) + query
        whole = self._checked({"prompt_token_ids": first + array("i", between) + document + array("i", after)})
        return whole if second_from is None else whole._replace(second_text=len(first) + second_from)

    def _checked(self, prompt: Mapping[str, Any]) -> Input:
        wishes = self._wishes
        encoded = self.encode({"cache_salt": wishes.cache_salt, **prompt}, False, wishes.keep_tokens, wishes.cut)
        return Input(encoded.tokens, cache_salt=encoded.cache_salt)

    def _text(self, text: str, room: int | None) -> "array[int]":
        """All of it, or with `room`, at least that many of its tokens."""
        return self._encode_prompt(text.lower() if self._lowers else text, False, room, self._wishes.cut)

    def _room(self, special_tokens: int) -> int | None:
        if (kept := self._wishes.keep_tokens) is not None and kept <= special_tokens:
            message = f"truncate_prompt_tokens is {kept}, which leaves no room beside {special_tokens} special tokens"
            raise InputError(message, "truncate_prompt_tokens")
        return None if kept is None else kept - special_tokens

    def _cut(self, tokens: "array[int]", count: int | None) -> "array[int]":
        if count is None:
            return tokens
        return tokens[max(0, len(tokens) - count) :] if self._wishes.cut == "left" else tokens[:count]
