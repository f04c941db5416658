"""What the two protocols' requests share: their common fields, and the chat request that each becomes."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import model_validator

from tonnage.core.errors import InputError
from tonnage.server.protocol.requests import ChatRequest, GenerationRequest, refuse_unsupported

T = TypeVar("T")

# Fields of a chat request whose answers neither protocol has a place for, with the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "echo": (False,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
}
_KIND_NAMES = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


class AgentChat(ChatRequest):
    """A chat request that was translated from an agent's."""

    is_agent: ClassVar[bool] = True


class AgentRequest(GenerationRequest):
    """The base of both bodies. vLLM's sampling fields work as they do in a chat request."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # the protocol's own
    translation_bytes: ClassVar[int] = 1024  # the most was measured for a tool in a namespace with a long name

    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_for_protocol(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, {**_UNSUPPORTED, **cls.unsupported}, " on this route")
        return data

    def as_chat(self, **translated: Any) -> AgentChat:
        """The shared fields, and those that were translated. None leaves a field as it is."""
        shared = {name: getattr(self, name) for name in self.model_fields_set & AgentRequest.model_fields.keys()}
        stated = {name: value for name, value in translated.items() if value is not None}
        stated["stream"] = True  # whole replies are read as streams too, so that one piece of code makes both
        return AgentChat.model_construct(**shared | stated)


class Item:
    """An object inside a body, such as a message, a block or a tool. It knows its place, for error messages."""

    __slots__ = ("_param", "fields", "place")

    def __init__(self, fields: object, place: str, param: str) -> None:
        self.place, self._param = place, param
        if not isinstance(fields, dict):
            raise self.error("must be an object")
        self.fields: dict[str, Any] = fields

    @classmethod
    def each(cls, values: list[Any], param: str) -> list["Item"]:
        """The objects in one of the body's own lists."""
        return [cls(value, f"{param}[{index}]", param) for index, value in enumerate(values)]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A field that is null or absent has the default. Without one, it is required."""
        value = self.fields.get(key)
        if value is None:
            value = default
        if not isinstance(value, kind):
            raise InputError(f"{self.place}.{key} must be {_KIND_NAMES[kind]}", self._param)
        return value

    def child(self, key: str, default: dict[str, Any] | None = None) -> "Item":
        return Item(self.get(key, dict, default), f"{self.place}.{key}", self._param)

    def children(self, key: str, default: list[Any] | None = None) -> list["Item"]:
        """A string in place of the list is one part of text."""
        text = self.fields.get(key)
        values = [{"type": "text", "text": text}] if isinstance(text, str) else self.get(key, list, default)
        return [Item(value, f"{self.place}.{key}[{index}]", self._param) for index, value in enumerate(values)]

    def error(self, what: str) -> InputError:
        return InputError(f"{self.place} {what}", self._param)

    def unsupported(self, key: str, remedy: str) -> InputError:
        return self.error(f"has the {key} {str(self.fields.get(key))[:64]!r}, which is not supported: {remedy}")


def function_tool(tool: Item, name: str, notes: list[str], parameters: object) -> dict[str, Any]:
    """A chat request's tool. `notes` follow its description, for what a chat template has no field for."""
    if "direct" not in tool.get("allowed_callers", list, ["direct"]):
        raise tool.unsupported("allowed_callers", 'only the model calls tools, so add "direct"')
    description = "\n\n".join(filter(None, [tool.get("description", str, ""), *notes]))
    function = {"name": name, "description": description or None, "parameters": parameters}
    function |= {flag: True for flag in ("strict", "defer_loading") if tool.get(flag, bool, False)}
    return {"type": "function", "function": function}
