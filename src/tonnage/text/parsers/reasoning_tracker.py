"""Follows a reply's reasoning token by token: to count it for `usage`, and to close it when its budget is spent."""

import codecs
import sys
from collections.abc import Iterable

from tonnage.core.sequences import ReasoningMarks, ThinkingBudget
from tonnage.text.parsers.markers import flagged
from tonnage.text.tokenizer.base import Tokenizer


class ReasoningTracker:
    """The state of one sequence's reasoning. It goes by the text, so a marker may be several tokens."""

    __slots__ = ("_marks", "_partial", "_tail", "_tail_chars", "_tokenizer", "state", "tokens")

    def __init__(self, marks: ReasoningMarks, tokenizer: Tokenizer) -> None:
        self.state = marks.state
        self.tokens = 0  # between the markers
        self._marks, self._tokenizer = marks, tokenizer
        self._tail = ""  # without white space
        self._tail_chars = max(map(len, (marks.opening, *marks.endings)))
        self._partial = b""

    @property
    def is_inside_character(self) -> bool:
        return bool(self._partial)

    def push(self, token: int) -> None:
        marks = self._marks
        if self.state == "over" and not marks.reopens:
            return
        data = self._partial + self._tokenizer.token_bytes(token)
        text, num_bytes = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[num_bytes:]
        is_marker = token in marks.token_ids
        text = self._tail + (flagged(self._tokenizer.token_name(token)) if is_marker else "".join(text.split()))
        if self.state != "inside":
            if marks.opening in text:
                self.state, text = "inside", ""
            elif not marks.opening.startswith(text):
                self.state = "over"
        elif any(ending in text for ending in marks.endings):
            self.state, text = "over", ""
        elif text == marks.opening:  # the prompt had opened it already
            text = ""
        else:
            self.tokens += 1
        self._tail = text[-self._tail_chars :]


class ReasoningCounter:
    """Counts the reasoning tokens of all of a request's choices."""

    def __init__(self, marks: ReasoningMarks, tokenizer: Tokenizer) -> None:
        self._marks, self._tokenizer = marks, tokenizer
        self._trackers: dict[int, ReasoningTracker] = {}
        self.tokens = 0

    def add(self, choice: int, tokens: Iterable[int]) -> None:
        if choice not in self._trackers:
            self._trackers[choice] = ReasoningTracker(self._marks, self._tokenizer)
        tracker = self._trackers[choice]
        self.tokens -= tracker.tokens
        for token in tokens:
            tracker.push(token)
        self.tokens += tracker.tokens


class BudgetKeeper:
    """Holds one sequence to its thinking budget, by naming the tokens that close its reasoning."""

    __slots__ = ("_budget", "_closing", "_has_closed", "_tracker")

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget = budget
        self._tracker = ReasoningTracker(budget.marks, tokenizer)
        self._closing: list[int] = []  # the tokens that are still to be forced, last first
        self._has_closed = False
        self._check()

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if there is one."""
        return self._closing[-1] if self._closing else None

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens will not be forced, so that they can be drafted or sampled ahead."""
        tracker = self._tracker
        if self._closing:
            return 0
        if tracker.state == "over":
            return sys.maxsize
        return max(1, self._budget.tokens - tracker.tokens)

    def push(self, token: int) -> None:
        self._tracker.push(token)
        if token == self.forced_token:
            self._closing.pop()
        if not self._closing:
            self._check()

    def _check(self) -> None:
        tracker, budget = self._tracker, self._budget
        if tracker.state == "inside" and tracker.tokens >= budget.tokens and not tracker.is_inside_character:
            self._closing = list(reversed(budget.last_closing if self._has_closed else budget.closing))
            self._has_closed = True
