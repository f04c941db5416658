"""A pooling model's input to token ids. A text that is cut keeps the special tokens around it."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tonnage.core.budget import Reserve
from tonnage.core.errors import InputError
from tonnage.engine.frontend.pooling_batch import Input
from tonnage.engine.inputs.chat_renderer import ChatRenderer
from tonnage.engine.inputs.prompt_encoder import PromptEncoder, Side, as_mapping
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.spec.pooler import Pooler
from tonnage.text.chat.messages import ChatInput
from tonnage.text.tokenizer.base import PairFraming


class Excerpt(NamedTuple):
    """A text of which only the first tokens count."""

    text: str
    max_tokens: int


class Pair(NamedTuple):
    """The two texts that a cross-encoder reads as one prompt."""

    query: str | Excerpt
    document: str | Excerpt


@dataclass(frozen=True)
class Tokenizing:
    """How one request's inputs are tokenized and truncated."""

    add_special_tokens: bool
    keep_tokens: int | None
    cut: Side
    cache_salt: str | None  # of the inputs that have none of their own
    template_kwargs: Mapping[str, Any]  # for the template that lays out a pair
    is_rendered: bool  # a chat template made the texts, so the model's default prompt does not go before them


class PoolingEncoder(PromptEncoder):
    """The prompt encoder for the inputs of one pooling request."""

    def __init__(self, model: ServedModel, reserve: Reserve, renderer: ChatRenderer, wishes: Tokenizing) -> None:
        super().__init__(model.tokenizer, reserve, model.config.vocab_size, model.config.max_model_len)
        self._wishes = wishes
        self._pooler = model.config.pooler or Pooler("first")
        self._default_prompt = "" if wishes.is_rendered else self._pooler.prompt
        self._pair_renderer = renderer if model.args.chat_template else None
        self._frame = frame = model.tokenizer.pair_framing
        if not wishes.add_special_tokens:
            self._frame = PairFraming([], [], [], None if frame.second_from is None else 0)
        self._last_query: tuple[str | Excerpt, array[int]] | None = None  # one query often goes with every document
        if wishes.template_kwargs and not (self._pair_renderer and self._pooler.labels):
            name = "instruction" if "instruction" in wishes.template_kwargs else "chat_template_kwargs"
            raise InputError(f"{name} needs a cross-encoder with --chat-template: write it into the query", name)

    def input(self, given: Any) -> Input:
        """`given` is a prompt in any of its forms, an excerpt, or a pair."""
        if isinstance(given, Pair):
            return self._pair(given) if self._pair_renderer is None else self._laid_out(given, self._pair_renderer)
        if isinstance(given, Excerpt):
            return self._single(given, {}, self._default_prompt)
        given = as_mapping(given)
        text = given.get("prompt")
        if isinstance(text, str) and given.get("prompt_token_ids") is None:
            return self._single(text, given, self._default_prompt)
        return self._checked(given)

    def too_long(self, tokens: int, is_exact: bool = True) -> InputError:
        length = tokens if is_exact else f"about {tokens}"
        return InputError(
            f"This model's maximum context length is {self._max_model_len} tokens. However, your input has {length} "
            "tokens. Split or shorten it, or set truncate_prompt_tokens to -1 to keep only what fits.",
            "input_tokens",
        )

    def _single(self, text: str | Excerpt, given: Mapping[str, Any], prompt: str) -> Input:
        before, after = self._tokenizer.framing if self._wishes.add_special_tokens else ([], [])
        room = self._room(len(before) + len(after))
        tokens = array("i", before) + self._cut(self._text(text, room, prompt), room) + array("i", after)
        whole = self._checked({**given, "prompt_token_ids": tokens})
        if not prompt or self._pooler.pools_prompt:
            return whole
        # As in sentence-transformers, the prompt's length is that of the prompt alone, less one closing token.
        alone = [*before, *self._text(prompt, None), *after]
        return whole._replace(pool_from=len(alone) - bool(alone and alone[-1] in self._tokenizer.special_ids))

    def _laid_out(self, pair: Pair, renderer: ChatRenderer) -> Input:
        """As in vLLM, a template that the user gave lays out a pair, from messages with these two roles."""
        messages = [{"role": "system", "content": self._default_prompt}] if self._default_prompt else []
        messages += [{"role": role, "content": self._spelled(text)} for role, text in pair._asdict().items()]
        kwargs = self._wishes.template_kwargs
        rendered = renderer.render(ChatInput(messages, add_generation_prompt=False, variables=kwargs))
        return self._single(rendered, {}, "") if isinstance(rendered, str) else self._checked(as_mapping(rendered))

    def _spelled(self, text: str | Excerpt) -> str:
        if isinstance(text, str):
            return text
        tokens = self._encode_prompt(text.text, False, text.max_tokens + 1, "right")
        return text.text if len(tokens) <= text.max_tokens else self._tokenizer.decode(tokens[: text.max_tokens])

    def _pair(self, pair: Pair) -> Input:
        """The longer text is cut first, and both alike once they are equally long, as in transformers."""
        before, between, after, second_from = self._frame
        room = self._room(len(before) + len(between) + len(after))
        if self._last_query is None or self._last_query[0] is not pair.query:
            self._last_query = pair.query, self._text(pair.query, room, self._default_prompt)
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

    def _text(self, given: str | Excerpt, room: int | None, prompt: str = "") -> "array[int]":
        """All of it after the prompt, or with `room`, at least that many of its tokens."""
        text = prompt + (given if isinstance(given, str) else given.text)
        text = text.lower() if self._pooler.lowercase else text
        if isinstance(given, str):
            return self._encode_prompt(text, False, room, self._wishes.cut)
        count = given.max_tokens + (len(self._text(prompt.rstrip(), None)) if prompt else 0)
        return self._encode_prompt(text, False, count, "right")[:count]

    def _room(self, special_tokens: int) -> int | None:
        if (kept := self._wishes.keep_tokens) is not None and kept <= special_tokens:
            message = f"truncate_prompt_tokens is {kept}, which leaves no room beside {special_tokens} special tokens"
            raise InputError(message, "truncate_prompt_tokens")
        return None if kept is None else kept - special_tokens

    def _cut(self, tokens: "array[int]", count: int | None) -> "array[int]":
        if count is None:
            return tokens
        return tokens[max(0, len(tokens) - count) :] if self._wishes.cut == "left" else tokens[:count]
