"""A prompt in any of its forms to token ids, in bounded memory."""

from array import array
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from tonnage.core.budget import Reserve
from tonnage.core.errors import InputError, PromptTooLongError
from tonnage.core.process import return_free_memory
from tonnage.core.sequences import PlacedImage
from tonnage.core.sizes import KIB
from tonnage.engine.inputs.images import Images, NoImages, images_given
from tonnage.text.control_tokens import unmarked
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.long_text import PIECE_CHARS, encode_in_pieces, estimate_tokens, measure

Side = Literal["left", "right"]

_LISTED_TOKEN_BYTES = 160  # in a list: the id as an object, and the token as a string
_KEPT_SCRATCH_BYTES = 256 * KIB  # less than this is left on the heap for the next text
_CUT_MARGIN_TOKENS = 64  # between where a text is cut and the tokens that are kept, so that the cut changes none


class EncodedPrompt(NamedTuple):
    """A prompt's token ids, with its text and its images."""

    text: str | None
    tokens: "array[int]"
    cache_salt: str | None
    images: Sequence[PlacedImage] = ()


class PromptEncoder:
    """Tokenizes, truncates and checks prompts.

    The scratch space of one piece of text is the caller's to lease. `Admission` sets one aside.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        reserve: Reserve,
        vocab_size: int,
        max_model_len: int,
        images: Images | None = None,
    ) -> None:
        self._images = images or NoImages()
        self._tokenizer = tokenizer
        self._reserve = reserve
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def encode(
        self, prompt: Any, add_special_tokens: bool, keep_tokens: int | None, side: Side | None
    ) -> EncodedPrompt:
        """With `keep_tokens`, a longer prompt loses the tokens on that side.

        With no side, it loses those on the left, but for the BOS that was added to its text, as in vLLM.
        """
        text, ids, cache_salt = _unpack(prompt)
        cut, kept_start = side or "left", 0
        if images := images_given(prompt):
            text, tokens, placed = self._images.place(
                text,
                None if ids is None else self.checked_ids(ids, "prompt"),
                images,
                add_special_tokens,
                lambda piece: self._encode_prompt(piece, False, None, cut),
                min(keep_tokens or self._max_model_len, self._max_model_len),
            )
            return EncodedPrompt(text and unmarked(text), self.checked_ids(tokens, "prompt"), cache_salt, placed)
        if ids is None and text is not None:
            ids = self._encode_prompt(text, add_special_tokens, keep_tokens, cut)
            kept_start = len(self._tokenizer.framing[0]) if add_special_tokens and side is None else 0
        if keep_tokens is not None and len(ids) > keep_tokens:
            if cut == "right" or keep_tokens <= kept_start:
                ids = ids[:keep_tokens]
            else:
                ids = [*ids[:kept_start], *ids[len(ids) - keep_tokens + kept_start :]]
        if len(ids) == 0:
            raise InputError("the prompt is empty: it needs at least one token", "prompt")
        if len(ids) > self._max_model_len:
            raise self.too_long(len(ids))
        return EncodedPrompt(text and unmarked(text), self.checked_ids(ids, "prompt"), cache_salt)

    def tokens_to_keep(self, wanted: int | None, reply_tokens: int | None) -> int | None:
        """What `truncate_prompt_tokens` comes to."""
        context = self._max_model_len
        if wanted == -1:
            return context - (1 if reply_tokens is None or reply_tokens >= context else reply_tokens)
        if wanted is not None and wanted > context:
            message = f"truncate_prompt_tokens is {wanted}, but the maximum context length is {context} tokens"
            raise InputError(message, "truncate_prompt_tokens")
        return wanted

    def tokenize(self, text: str, add_special_tokens: bool) -> "array[int]":
        """The text may be longer than the context, as long as the reserve could hold its tokens in a reply."""
        size = measure(self._tokenizer, text, self._reserve.capacity_bytes // _LISTED_TOKEN_BYTES)
        with self._reserve.lease(size.tokens * len(text) // max(1, size.chars) * _LISTED_TOKEN_BYTES, "prompt"):
            return encode_in_pieces(self._tokenizer, text, add_special_tokens, self._scratch)

    def detokenize(self, ids: Sequence[int]) -> str:
        with self._reserve.lease(len(ids) * _LISTED_TOKEN_BYTES, "tokens"):
            return self._tokenizer.decode(self.checked_ids(ids, "tokens").tolist())

    def checked_ids(self, ids: Any, param: str) -> "array[int]":
        try:
            tokens = array("i", ids)
        except (TypeError, OverflowError):
            raise InputError(f"{param} must hold token ids, from 0 to {self._vocab_size - 1}", param) from None
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise InputError(f"{param} has token id {token}; ids run from 0 to {self._vocab_size - 1}", param)
        return tokens

    def too_long(self, tokens: int, is_exact: bool = True) -> InputError:
        """Gateways match on the first sentence, which is vLLM's and OpenAI's."""
        length = tokens if is_exact else f"about {tokens}"
        return PromptTooLongError(
            f"This model's maximum context length is {self._max_model_len} tokens. However, your prompt has {length} "
            "tokens, which leaves no room for a reply. Shorten it, or set truncate_prompt_tokens.",
            tokens,
            self._max_model_len,
        )

    def _encode_prompt(self, text: str, add_special_tokens: bool, keep_tokens: int | None, cut: Side) -> "array[int]":
        if len(text) <= PIECE_CHARS:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if keep_tokens is None:
            size = measure(self._tokenizer, text, self._max_model_len)
            if size.fewest_tokens > self._max_model_len:
                count, is_whole = estimate_tokens(self._tokenizer, text, size)
                raise self.too_long(count, is_exact=is_whole)
        else:
            size = measure(self._tokenizer, text, keep_tokens + _CUT_MARGIN_TOKENS, from_end=cut == "left")
            text = text[len(text) - size.chars :] if cut == "left" else text[: size.chars]
        return encode_in_pieces(self._tokenizer, text, add_special_tokens, self._scratch)

    @contextmanager
    def _scratch(self, scratch_bytes: int) -> Iterator[None]:
        with self._reserve.lease(scratch_bytes, "prompt"):
            yield
            if scratch_bytes > _KEPT_SCRATCH_BYTES:
                return_free_memory()


def as_mapping(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, Mapping):
        return prompt
    return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}


def _unpack(prompt: Any) -> tuple[str | None, Any, str | None]:
    """The prompt's text, token ids and cache salt. At least one of the first two is there."""
    prompt = as_mapping(prompt)
    if prompt.get("prompt_embeds") is not None and len(prompt["prompt_embeds"]):
        raise InputError("prompt_embeds is not supported: a prompt is text or token ids", "prompt_embeds")
    text, ids, cache_salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt")
    is_sequence = isinstance(ids, Sized) and hasattr(ids, "__getitem__") and not isinstance(ids, str | bytes | Mapping)
    if not (isinstance(text, str) if ids is None else is_sequence):
        raise InputError('a prompt is a string, {"prompt": "..."} or {"prompt_token_ids": [...]}', "prompt")
    return text, ids, checked_cache_salt(cache_salt)


def checked_cache_salt(salt: object) -> str | None:
    if salt is None or (isinstance(salt, str) and 0 < len(salt) <= 256 and salt.isprintable()):
        return salt
    raise InputError("cache_salt must be a string of 1 to 256 printable characters", "cache_salt")
