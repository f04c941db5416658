"""OpenAI-style messages and tools: checked, and put in one form, whichever of their many forms a client sent."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tonnage.core.errors import InputError

Message = dict[str, Any]
Part = dict[str, Any]

# Stands for an image in a rendered conversation. Unlike a model's own placeholder, it is in no user's text.
IMAGE_MARK = f"<image-{secrets.token_hex(16)}>"

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # clients and templates each know one of them
INSTRUCTION_ROLES = ("system", "developer")

# The key that holds a part's text, by the part's type.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_IMAGE_TYPES = ("image_url", "input_image", "image_pil", "image")
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url")


class ImageMarking(NamedTuple):
    """A model's image placeholder, and the mark that replaces it while a conversation is rendered."""

    placeholder: str  # what the model's template writes for an image
    mark: str  # what the prompt gets in its place
    framing: tuple[str, str] = ("", "")  # the text on its two sides, for a template that writes no image itself


@dataclass(frozen=True)
class ChatInput:
    """All that a prompt is rendered from. The messages are as the client sent them, and unchecked."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None  # a name or a template, never a path, since it may come from a client
    variables: Mapping[str, Any] = field(default_factory=dict)  # vLLM's chat_template_kwargs
    tool_parser: str | None = None  # the format of calls, for a template that writes none itself
    images: ImageMarking | None = None  # if the model takes images
    # An agent knows nothing of the model, and sends its whole history each turn. So its later instructions stay in
    # their place, which keeps the prefix cache, and its roles and reasoning effort become what the template takes.
    is_agent: bool = False


def image_sources(messages: object) -> Iterator[object]:
    """The URL or the object in each image part, in order. Whatever is malformed is left to `normalize_messages`."""
    for message in messages if isinstance(messages, list | tuple) else ():
        for part in filter(_is_image, _parts_of(message)):
            source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
            yield source.get("url") if isinstance(source, Mapping) else source


def without_image_data(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The same messages, with an empty part in the place of each image."""
    return [
        {**message, "content": [{"type": "image"} if _is_image(part) else part for part in message["content"]]}
        if any(map(_is_image, _parts_of(message)))
        else message
        for message in messages
    ]


def normalize_messages(messages: object, takes_images: bool = False) -> list[Message]:
    """Copies of the messages, in which content is a string or a list of parts, each an image or with a "text".

    A call's arguments are the text of a JSON object. Reasoning stands under all of `REASONING_KEYS`.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message", "messages")
    return [_message(message, f"messages[{index}]", takes_images) for index, message in enumerate(messages)]


def message_text(message: Message) -> str:
    """The text of a normalized message, with its parts joined as vLLM joins them."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def last_message_text(messages: Sequence[Mapping[str, Any]]) -> str:
    return message_text({"content": _content(messages[-1].get("content") or "", "the last message", True)})


def normalize_tool(tool: Any) -> Any:
    """OpenAI's form of a tool, with its keys in the order that models were trained on. Other forms pass unchanged."""
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool
    function = {key: tool["function"].get(key) for key in ("name", "description", "parameters", *tool["function"])}
    return {"type": "function", "function": None, **_stated(tool)} | {"function": _stated(function)}


def _message(message: object, place: str, takes_images: bool) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{place} must be an object with a role and content", "messages")
    result = _stated(message)
    content = result.get("content", "")
    if content in ("", []):
        content = result.get("refusal", content)
    result["content"] = _content(content, place, takes_images)
    calls = result.pop("tool_calls", None)
    if older_call := result.pop("function_call", None):
        calls = calls or [{"type": "function", "function": older_call}]
    if calls:
        if not isinstance(calls, list | tuple):
            raise InputError(f"{place}.tool_calls must be a list", "messages")
        result["tool_calls"] = [_tool_call(call, place) for call in calls]
    for key in REASONING_KEYS:
        if isinstance(result.get(key), str) and result[key]:
            return result | dict.fromkeys(REASONING_KEYS, result[key])
    return result


def _content(content: object, place: str, takes_images: bool) -> str | list[Part]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(f"{place}.content must be a string or a list of parts", "messages")
    parts = (
        {"type": "image"} if takes_images and _is_image(part) else _checked_text_part(part, place) for part in content
    )
    return [part for part in parts if part is not None] or ""


def _checked_text_part(part: object, place: str) -> Part | None:
    """None for a part whose text is null. Keys of a client's own are kept, since some templates read them."""
    if not isinstance(part, Mapping):
        part = {"text": part}
    kind = str(part.get("type", "text"))
    if kind not in _TEXT_KEYS:
        raise InputError(f"{place} has a part of type {kind[:40]!r}, which this model does not take here", "messages")
    key = _TEXT_KEYS[kind]
    text = part.get(key, False)
    if text is None:
        return None
    if kind == "thinking" and isinstance(text, list):  # Mistral's form
        text = message_text({"content": _content(text, place, False)})
    if not isinstance(text, str):
        raise InputError(f'{place}.content: a part must look like {{"type": "{kind}", "{key}": "..."}}', "messages")
    if kind == "tool_reference":
        return {**part, "text": text}
    return {name: value for name, value in part.items() if name != key} | {"type": "text", "text": text}


def _tool_call(call: object, place: str) -> dict[str, Any]:
    if isinstance(call, Mapping) and "function" not in call and "name" in call:  # as some templates' guides have it
        call = {**call, "function": {"name": call["name"], "arguments": call.get("arguments")}}
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise InputError(f'{place}.tool_calls: a call must look like {{"function": {{"name": ...}}}}', "messages")
    function = {**call["function"], "arguments": _arguments(call["function"].get("arguments"))}
    return {**call, "type": call.get("type") or "function", "function": function}


def _arguments(given: object) -> str:
    """Arguments that were cut off stay in a conversation's history. An error would fail every later turn."""
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return "{}"
    if not isinstance(parsed, Mapping):
        return "{}"
    if isinstance(given, str) and "\\u" not in given and "\\/" not in given:  # escapes would hide a control token
        return given
    return json.dumps(dict(parsed), ensure_ascii=False, default=str)


def _parts_of(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _is_image(part: object) -> bool:
    """vLLM lets a part leave out its type."""
    if not isinstance(part, Mapping):
        return False
    return part["type"] in _IMAGE_TYPES if "type" in part else "image_url" in part or "image_pil" in part


def _stated(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
