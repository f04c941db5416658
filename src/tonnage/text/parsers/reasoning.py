"""The reasoning that some models write between `<think>` and `</think>`, before their answer."""

from collections.abc import Iterable, Sequence

from tonnage.text.parsers.layout import Thinking
from tonnage.text.parsers.scanner import Reading, Scanner, Sink, Trimmed
from tonnage.text.tokenizer.base import Tokenizer

OPEN, CLOSE = "<think>", "</think>"
# Where a reply begins if its prompt does not say. DeepSeek-R1 always reasons, and may leave out the opening mark.
REASONING_PARSERS: dict[str, Thinking] = {"deepseek_r1": "inside", "qwen3": "possible"}

_TAIL_TOKENS, _TAIL_CHARS = 16, 128  # of a prompt: enough for a mark and the white space after it


class ReasoningCounter:
    """Counts the tokens between the two marks, over all of a request's choices, for `usage`."""

    def __init__(self, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self.tokens = 0
        self._start = thinking
        self._open_id, self._close_id = tokenizer.token_id(OPEN), tokenizer.token_id(CLOSE)
        self._states: dict[int, Thinking] = {}

    def add(self, choice: int, tokens: Iterable[int]) -> None:
        state = self._states.get(choice, self._start)
        for token in tokens:
            if state == "over":
                break
            if token == self._open_id:
                state = "inside"
            elif token == self._close_id:
                state = "over"
            elif state == "inside":
                self.tokens += 1
        self._states[choice] = state


def thinking_after_prompt(parser: str, prompt: str | Sequence[int], tokenizer: Tokenizer) -> Thinking:
    """A template may open the reasoning itself, or close it to turn thinking off."""
    text = prompt[-_TAIL_CHARS:] if isinstance(prompt, str) else tokenizer.decode(list(prompt[-_TAIL_TOKENS:]))
    if text.rstrip().endswith(OPEN):
        return "inside"
    return "over" if text.rstrip().endswith(CLOSE) else REASONING_PARSERS[parser]


def thinking_in_message(text: str) -> Thinking:
    """At the end of a message that the model is to continue."""
    return "inside" if text.rfind(OPEN) > text.rfind(CLOSE) else "over"


def read_reasoning(scanner: Scanner, thinking: Thinking, reasoning: Sink, content: Sink) -> Reading[None]:
    """Leaves the scanner where the answer begins."""
    if thinking == "over":
        return
    space = yield from scanner.space()
    if (yield from scanner.take(OPEN)) or thinking == "inside":
        yield from scanner.until([CLOSE], Trimmed(reasoning))
        yield from scanner.space()
    else:
        content(space)
