"""What a chat reply is made of, as far as the engine must know it."""

from dataclasses import dataclass

from tonnage.core.sequences import ReasoningMarks
from tonnage.text.parsers.reasoning import THINK
from tonnage.text.parsers.syntax import ReasoningFormat, Thinking


@dataclass(frozen=True)
class ReplyLayout:
    """The parts of a reply that its grammar, its detokenizer and its thinking budget must allow for."""

    thinking: Thinking = "over"
    marker_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for the parser
    # Lark rules for what follows the reasoning. The first is `reply`, and `@answer` is the structured output.
    rules: str | None = None
    reasoning: ReasoningFormat = THINK
    marks: ReasoningMarks | None = None  # if there is a reasoning parser
