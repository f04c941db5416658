"""Builds a chat's messages from an agent's history, in which one turn may be many items or blocks."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tonnage.core.errors import InputError
from tonnage.server.protocol.requests import MAX_MESSAGES
from tonnage.server.serving.tool_choice import MAX_NAME_CHARS


class Image(NamedTuple):
    """An image in a message."""

    url: str


Part = str | Image


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)  # the message's other keys


class History:
    """A conversation so far. Neighbours of one role are one message, as the model wrote it and as templates want it."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._called: dict[str, str] = {}  # functions' names, by call id
        self._result_images: list[Part] = []

    def add_content(self, role: str, parts: list[Part]) -> None:
        """An empty message is left out, but for one that is the user's whole turn."""
        if not any(parts) and role == "user" and not (self._turns and self._turns[-1].role == "tool"):
            self._turn_of(role)
        elif parts := [part for part in parts if part]:
            turn = self._turn_of(role)
            if turn.parts and isinstance(turn.parts[-1], str) and isinstance(parts[0], str):
                turn.parts.append("")  # a blank line between two messages
            turn.parts += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._called[call_id] = name[:MAX_NAME_CHARS]  # each of its results repeats it
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").others.setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        """Few templates show an image in a tool's message, so the images follow the results, in the user's."""
        others = {"tool_call_id": call_id, "name": self._called.get(call_id)}
        self._turns.append(_Turn("tool", [part for part in parts if isinstance(part, str)], others=others))
        self._result_images += [part for part in parts if isinstance(part, Image)]

    def forget_reasoning(self, kept_turns: int) -> None:
        """Keep only the reasoning that follows the last `kept_turns` messages of the user's."""
        for turn in reversed(self._turns):
            if kept_turns <= 0:
                turn.reasoning.clear()
            kept_turns -= turn.role == "user"

    def chat_fields(self, param: str, continues: bool) -> dict[str, Any]:
        """The fields of a chat request. If it `continues`, the model goes on with a last message that is its own."""
        self._add_result_images()
        if not 0 < len(self._turns) <= MAX_MESSAGES:
            raise InputError(f"{param} must hold 1 to {MAX_MESSAGES:,} messages that are not empty", param)
        last = self._turns[-1]
        continues = continues and last.role == "assistant" and bool(last.parts) and not last.others
        messages = [_message(turn) for turn in self._turns]
        return {"messages": messages, "continue_final_message": continues, "add_generation_prompt": not continues}

    def _turn_of(self, role: str) -> _Turn:
        self._add_result_images()
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]

    def _add_result_images(self) -> None:
        if self._result_images:
            self._turns.append(_Turn("user", self._result_images))
            self._result_images = []


def _message(turn: _Turn) -> dict[str, Any]:
    content: list[dict[str, Any]] = []
    for is_text, run in itertools.groupby(turn.parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": "\n".join(map(str, run))})
        else:
            content += [{"type": "image_url", "image_url": {"url": image[0]}} for image in run]
    is_text = all(part["type"] == "text" for part in content)
    return {
        "role": turn.role,
        "content": "".join(part["text"] for part in content) if is_text else content,
        "reasoning": "\n".join(turn.reasoning) or None,
        **turn.others,
    }
