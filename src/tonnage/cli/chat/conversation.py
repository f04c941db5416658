"""A chat's history, and the showing of an answer."""

import logging
import re
from abc import ABC, abstractmethod
from typing import TextIO

logger = logging.getLogger("tonnage")

Turns = list[dict[str, str]]

# A model's text must not drive the terminal: every control character but tab and newline, and the bidi overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Conversation(ABC):
    """A chat's history, and the model that answers its next message."""

    def __init__(self, system_prompt: str | None) -> None:
        self.system: Turns = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.turns: Turns = []

    @abstractmethod
    def reply(self, message: str) -> None:
        """Stream the answer to stdout. Ctrl-C ends the answer, and keeps what there is of it."""


def show_piece(text: str, file: TextIO) -> None:
    print(_CONTROLS.sub("", text), end="", file=file, flush=True)


def note_forgotten(messages: int) -> None:
    if messages:
        logger.info("(the context is full: forgetting the oldest %d messages)", messages)
