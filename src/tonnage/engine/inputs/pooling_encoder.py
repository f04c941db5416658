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

_TEXT_MARK = "tonnagemark7f3a"  # text that no template rewrites, to find what it writes after a pair


class Excerpt(NamedTuple):
    """A text of which only the first tokens count."""

    text: str
    max_tokens: int


class Pair(NamedTuple):
    """The two texts that a cross-encoder reads as one prompt."""

    query: str | Excerpt
    document: str | Excerpt
    template: str | None = None  # the caller's own chat template for it


@dataclass(frozen=True)
class Tokenizing:
    """How one request's inputs are tokenized and truncated."""

    add_special_tokens: bool
    keep_tokens: int | None
    cut: Side
    cache_salt: str | None  # of the inputs that have none of their own
    template_kwargs: Mapping[str, Any]  # for the template that lays out a pair
    is_rendered: bool  # a chat template made the texts, so the model's default prompt does not go before them
    prompt_name: str | None


class PoolingEncoder(PromptEncoder):
    """The prompt encoder for the inputs of one pooling request."""

    def __init__(self, model: ServedModel, reserve: Reserve, renderer: ChatRenderer, wishes: Tokenizing) -> None:
        super().__init__(model.tokenizer, reserve, model.config.vocab_size, model.config.max_model_len)
        self._wishes = wishes
        self._pooler = model.config.pooler or Pooler("first")
        self._prompt = _chosen_prompt(self._pooler, wishes)
        self._renderer, self._has_user_template = renderer, bool(model.args.chat_template)
        self._has_template = self._has_user_template or self._pooler.pair_format == "template"
        self._template_ending: array[int] | None = None
        self._frame = frame = model.tokenizer.pair_framing
        if not wishes.add_special_tokens:
            self._frame = PairFraming([], [], [], None if frame.second_from is None else 0)
        self._last_query: tuple[str | Excerpt, array[int]] | None = None  # one query often goes with every document
        if wishes.template_kwargs and not (self._has_template and self._pooler.labels):
            name = "instruction" if "instruction" in wishes.template_kwargs else "chat_template_kwargs"
            raise InputError(f"{name} needs a cross-encoder with --chat-template: write it into the query", name)

    def input(self, given: Any) -> Input:
        """`given` is a prompt in any of its forms, an excerpt, or a pair."""
        if isinstance(given, Pair):
            if self._has_template or given.template:
                return self._laid_out(given)
            if self._pooler.pair_format == "joined":
                return self._single(self._spelled(given.query) + self._spelled(given.document), {}, self._prompt)
            return self._pair(given)
        # To a model with a template for pairs, the prompt is a system message, which a single text has no place for.
        prompt = "" if self._pooler.pair_format == "template" and not self._wishes.prompt_name else self._prompt
        if isinstance(given, Excerpt):
            return self._single(given, {}, prompt)
        given = as_mapping(given)
        text = given.get("prompt")
        if isinstance(text, str) and given.get("prompt_token_ids") is None:
            return self._single(text, given, prompt)
        if self._wishes.prompt_name is not None:
            raise InputError("prompt_name is for texts: put the prompt's own tokens before token ids", "prompt_name")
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

    def _laid_out(self, pair: Pair) -> Input:
        """A pair in a template. One that is cut keeps the template's ending, where a reranker gives its verdict."""
        is_own = not (self._has_user_template or pair.template)  # the model's own writes its special tokens itself
        before, after = self._tokenizer.framing if self._wishes.add_special_tokens and not is_own else ([], [])
        room = self._room(len(before) + len(after))
        tokens = self._text(self._rendered(pair, is_own), room)
        if room is not None and len(tokens) > room and self._wishes.cut == "right":
            if self._template_ending is None:
                marked = self._rendered(Pair(_TEXT_MARK, _TEXT_MARK, pair.template), is_own)
                _, mark, ending = marked.rpartition(_TEXT_MARK)
                self._template_ending = self._text(ending if mark else "", None)
            after = [*self._template_ending, *after]
            room = self._room(len(before) + len(after))
        return self._checked({"prompt_token_ids": array("i", before) + self._cut(tokens, room) + array("i", after)})

    def _rendered(self, pair: Pair, is_own: bool) -> str:
        """As in vLLM, the messages have the roles `query` and `document`.

        The model's own template is written for sentence-transformers, whose instruction is the system message.
        """
        kwargs = self._wishes.template_kwargs
        system = kwargs.get("instruction", self._prompt) if is_own else self._prompt
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "query", "content": self._spelled(pair.query)})
        messages.append({"role": "document", "content": self._spelled(pair.document)})
        chat = ChatInput(messages, add_generation_prompt=False, template=pair.template, variables=kwargs)
        rendered = self._renderer.render(chat)
        if not isinstance(rendered, str):
            raise InputError("Mistral's own tokenizer cannot lay out a pair: give --tokenizer-mode hf", "chat_template")
        return rendered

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
            self._last_query = pair.query, self._text(pair.query, room, self._prompt)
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


def _chosen_prompt(pooler: Pooler, wishes: Tokenizing) -> str:
    """The prompt that the request names, or else the model's default."""
    if wishes.prompt_name is None:
        return "" if wishes.is_rendered else pooler.prompt
    if wishes.is_rendered:
        raise InputError("prompt_name is for texts: with messages, write the prompt into one", "prompt_name")
    prompts = dict(pooler.named_prompts)
    if wishes.prompt_name not in prompts:
        known = f"this model's prompts are {', '.join(prompts):.1000}" if prompts else "this model has no prompts"
        raise InputError(f"prompt_name is {wishes.prompt_name!r:.80}, but {known}", "prompt_name")
    return prompts[wishes.prompt_name]
