"""Stop checking: the one place that decides when a sequence has finished, and why."""

from tonnage.core.errors import InputError
from tonnage.core.sequences import SequenceInput, SequenceOutput
from tonnage.text.parsers.reasoning_tracker import BudgetKeeper
from tonnage.text.sequence_text import SequenceText
from tonnage.text.stop_strings import StopStrings
from tonnage.text.tokenizer.base import Tokenizer


class StopChecker:
    """One sequence's stop conditions: its length, its stop tokens, the end of its grammar, and its stop strings."""

    __slots__ = ("_input", "_num_generated", "_stop_strings", "_text", "budget")

    def __init__(self, seq_input: SequenceInput, tokenizer: Tokenizer | None) -> None:
        """Only stop strings and a thinking budget need the tokenizer."""
        self._input = seq_input
        self._num_generated = 0
        self._stop_strings: StopStrings | None = None
        if seq_input.text.stop:
            assert tokenizer is not None
            self._stop_strings = StopStrings(seq_input.text.stop, include_match=seq_input.text.include_stop)
            self._text = SequenceText(tokenizer, seq_input)
        self.budget: BudgetKeeper | None = None  # it stops the reasoning, and not the sequence
        if seq_input.sampling.thinking_budget:
            assert tokenizer is not None
            self.budget = BudgetKeeper(seq_input.sampling.thinking_budget, tokenizer)

    def check_token(self, output: SequenceOutput) -> None:
        """Take the output's token, which is the sequence's next. If it is the last, write why into the output."""
        token, sampling = output.token, self._input.sampling
        assert token is not None
        self._num_generated += 1
        if token in sampling.stop_token_ids:
            output.finish_reason = "stop"
        elif self._num_generated == self._input.max_tokens:
            output.finish_reason = "length"
        if sampling.constraint:
            try:
                if sampling.constraint.accept(token):
                    output.finish_reason = "stop"
            except InputError as error:
                output.error = error.with_traceback(None)
        if self.budget:
            self.budget.push(token)
        if self._stop_strings:
            self._stop_strings.push(self._text.push(token), may_stop=self._num_generated > sampling.min_tokens)
            output.safe_chars = self._stop_strings.safe_chars
            if self._stop_strings.match is not None:
                output.finish_reason, output.stop_string = "stop", self._stop_strings.match

    def check_prefill(self, output: SequenceOutput, num_computed: int, all_reported: bool) -> None:
        """For a step that sampled nothing. A sequence that pools may finish before the end of its prompt."""
        if self._input.pooling:
            if all_reported:
                output.finish_reason = "stop"
        elif not self._input.max_tokens and num_computed == len(self._input.prompt):
            output.finish_reason = "length"
