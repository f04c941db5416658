"""What a chat reply is made of, as far as the engine must know it."""

from dataclasses import dataclass
from typing import Literal

Thinking = Literal["inside", "possible", "over"]  # the state of the model's reasoning, where the reply begins


@dataclass(frozen=True)
class ReplyLayout:
    """The parts of a reply that its grammar and its detokenizer must allow for."""

    thinking: Thinking = "over"
    marker_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for the parsers
    # Lark rules for what follows the reasoning. The first is `reply`, and `@answer` is the structured output.
    rules: str | None = None
