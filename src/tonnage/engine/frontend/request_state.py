"""A request's state, in compact form. The loop's thread writes it, and a reader on any thread pulls from it.

There is no lock. The writer stores a token's logprobs and looks for stop strings, then stores the token, then the
finish; the reader looks in the opposite order, so whatever it sees is complete. Text is not stored: the reader makes it
from the tokens.
"""

import asyncio
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tonnage.core.api.logprobs import LogprobTable
from tonnage.core.api.outputs import RequestMetrics
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.sequences import SequenceInput, SequenceOutput
from tonnage.engine.frontend.admission import Claim
from tonnage.text.stop_strings import StopStrings
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.detokenizer import Detokenizer

if TYPE_CHECKING:
    from tonnage.engine.frontend.pooling_batch import PoolingBatch


class ChoiceText:
    """One sequence's tokens as the text that its request asked for. Equal tokens always give equal text."""

    __slots__ = ("_detokenizer", "_hidden")

    def __init__(
        self, tokenizer: Tokenizer, seq_input: SequenceInput, params: SamplingParams, marker_ids: frozenset[int]
    ) -> None:
        self._detokenizer = Detokenizer(
            tokenizer, seq_input.prompt, skip_special_tokens=params.skip_special_tokens, never_skipped=marker_ids
        )
        self._hidden = frozenset() if params.include_stop_str_in_output else seq_input.sampling.stop_token_ids

    def push(self, token: int) -> str:
        return "" if token in self._hidden else self._detokenizer.push(token)

    def flush(self) -> str:
        return self._detokenizer.flush()


class Choice:
    """One of a request's n sequences."""

    __slots__ = ("_text", "finish_reason", "input", "logprobs", "stop_reason", "stops", "tokens")

    def __init__(
        self, seq_input: SequenceInput, params: SamplingParams, tokenizer: Tokenizer, marker_ids: frozenset[int]
    ) -> None:
        self.input = seq_input
        self.tokens = array("i")
        self.logprobs = None if params.logprobs is None else LogprobTable()
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.stops = StopStrings(params.stop, include_match=params.include_stop_str_in_output) if params.stop else None
        self._text = ChoiceText(tokenizer, seq_input, params, marker_ids) if self.stops else None

    def record(self, output: SequenceOutput, params: SamplingParams) -> str | None:
        """Store the output's token. Returns why the choice must finish, if it must; the loop then publishes that.

        Raises InputError if the sequence's constraint fails.
        """
        finish_reason, token = output.finish_reason, output.token
        if token is not None:
            if (constraint := self.input.sampling.constraint) and constraint.accept(token):
                finish_reason = "stop"
            if self.logprobs is not None and output.logprobs is not None:
                self.logprobs.append(output.logprobs)
            if finish_reason == "stop" and token in (params.stop_token_ids or ()):
                self.stop_reason = token
            if self._text is not None and self.stops is not None:
                self.stops.push(self._text.push(token), may_stop=len(self.tokens) >= self.input.sampling.min_tokens)
                if self.stops.match is not None:
                    finish_reason, self.stop_reason = "stop", self.stops.match
            self.tokens.append(token)
        return finish_reason


class RequestState:
    def __init__(
        self,
        request_id: str,
        text: str | None,
        seq_inputs: Sequence[SequenceInput],
        params: SamplingParams,
        tokenizer: Tokenizer,
        claim: Claim,
        arrival_time: float,
        marker_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.request_id = request_id
        self.text = text
        self.prompt = seq_inputs[0].prompt
        self.priority = seq_inputs[0].priority
        self.params = params
        self.claim = claim
        self.marker_ids = marker_ids  # special tokens that stay in the text, for the chat parsers
        self.choices = [Choice(seq_input, params, tokenizer, marker_ids) for seq_input in seq_inputs]
        self.open_choices = len(seq_inputs)
        self.prompt_logprobs = None if params.prompt_logprobs is None else LogprobTable()  # from the first sequence
        self.batch: PoolingBatch | None = None  # of a pooling request, whose choices each run one input after another
        self.cached_tokens = 0
        self.metrics = RequestMetrics(arrival_time)
        self.error: Exception | None = None
        self.ended = False  # finished, aborted or failed: the loop will not write here again
        self.waiter: asyncio.Future[None] | None = None  # set by a reader that has run out of news
