"""OpenAI-style messages, checked and put in the shape that chat templates read."""

import json
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from tonnage.core.errors import InputError

Message = dict[str, Any]
# "string" joins a list of parts, "openai" wraps a string as one part, and "either" leaves both as they came.
ContentFormat = Literal["string", "openai", "either"]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_TYPES = ("image_url", "input_image", "image_pil", "image")
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url")

# Stands for an image in a rendered conversation. Unlike a model's own placeholder, it is in no user's text.
IMAGE_MARK = f"<image-{secrets.token_hex(16)}>"

# What becomes of an image: a part for the template to write, IMAGE_MARK at the start of its message's text, or nothing.
ImageForm = Literal["part", "mark", "dropped", "refused"]


def image_sources(messages: object) -> Iterator[object]:
    """The URL or the object in each image part, in order. Whatever is malformed is left to `normalize_messages`."""
    for message in messages if isinstance(messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in filter(_is_image, content if isinstance(content, list | tuple) else ()):
            source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
            yield source.get("url") if isinstance(source, Mapping) else source


def normalize_messages(messages: object, content_format: ContentFormat, images: ImageForm = "refused") -> list[Message]:
    """Copies: the caller's messages are not changed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message", "messages")
    return [_message(message, f"messages[{index}]", content_format, images) for index, message in enumerate(messages)]


def _message(message: object, place: str, content_format: ContentFormat, images: ImageForm) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{place} must be an object with a role and content", "messages")
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = _content(result.get("content", ""), place, content_format, images)
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InputError(f"{place}.tool_calls must be a list", "messages")
        result["tool_calls"] = [_tool_call(call, place) for call in calls]
    return result


def _content(
    content: object, place: str, content_format: ContentFormat, images: ImageForm
) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content_format == "openai" else content
    if not isinstance(content, list | tuple):
        raise InputError(f"{place}.content must be a string or a list of parts", "messages")
    count = 0 if images == "refused" else sum(map(_is_image, content))
    if count and images == "part":
        return [{"type": "image"} if _is_image(p) else {"type": "text", "text": _part_text(p, place)} for p in content]
    texts = [_part_text(part, place) for part in content if not (count and _is_image(part))]
    if count and images == "mark":  # where vLLM puts them
        texts[:1] = ["\n".join([*[IMAGE_MARK] * count, *texts[:1]])]
    return "\n".join(texts) if content_format == "string" else [{"type": "text", "text": text} for text in texts]


def _is_image(part: object) -> bool:
    """vLLM lets a part leave out its type."""
    if not isinstance(part, Mapping):
        return False
    return part["type"] in _IMAGE_TYPES if "type" in part else "image_url" in part or "image_pil" in part


def _part_text(part: object, place: str) -> str:
    if isinstance(part, Mapping):
        kind = str(part.get("type", "text"))
        if kind not in _TEXT_KEYS:
            raise InputError(
                f"{place} has a part of type {kind[:40]!r}, which this model does not take here", "messages"
            )
        part = part.get(_TEXT_KEYS[kind])
    if not isinstance(part, str):
        raise InputError(f'{place}.content: a part must look like {{"type": "text", "text": "..."}}', "messages")
    return part


def _tool_call(call: Any, place: str) -> Any:
    """OpenAI sends a call's arguments as a string of JSON; templates expect the object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError):
        raise InputError(f"{place}: the arguments of a tool call are not valid JSON", "messages") from None
