"""The forms that a prompt takes in vLLM's Python API."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

# Under "image", one image or a list of them: each a PIL image, an array of pixels, or the bytes of a file.
MultiModalData = Mapping[str, Any]


class TextPrompt(TypedDict):
    """A prompt that is given as text."""

    prompt: str
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[MultiModalData | None]


class TokensPrompt(TypedDict):
    """A prompt that is given as token ids."""

    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str | None]  # only passed through to the output
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[MultiModalData | None]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt


def as_prompt(given: str | Sequence[int], images: Sequence[object] = (), cache_salt: str | None = None) -> Prompt:
    if isinstance(given, str):
        return TextPrompt(prompt=given, cache_salt=cache_salt, multi_modal_data={"image": images})
    return TokensPrompt(prompt_token_ids=given, cache_salt=cache_salt, multi_modal_data={"image": images})
