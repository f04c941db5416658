"""The front end's state of one request, in compact form. The tracker writes it, and a reader on any thread reads it.

There is no lock. The tracker stores a token's logprobs and what the stop strings allow, then the token, then the
finish; the reader looks in the opposite order, so whatever it sees is complete. Text is not stored: the reader makes it
from the tokens.
"""

import asyncio
from array import array
from typing import TYPE_CHECKING

from tonnage.core.api.logprobs import LogprobTable
from tonnage.core.api.outputs import RequestMetrics
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.sequences import SequenceInput, SequenceOutput
from tonnage.engine.frontend.admission import Claim
from tonnage.engine.loop.grammars import Grammar

if TYPE_CHECKING:
    from tonnage.engine.frontend.pooling_batch import PoolingBatch
    from tonnage.speech.clips import Clip


class Choice:
    """The output so far of one of a request's n sequences."""

    __slots__ = ("finish_reason", "logprobs", "safe_chars", "seq_id", "stop_reason", "tokens")

    def __init__(self, seq_id: int, with_logprobs: bool) -> None:
        self.seq_id = seq_id
        self.tokens = array("i")
        self.logprobs = LogprobTable() if with_logprobs else None
        self.safe_chars = 0  # see SequenceOutput
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    def append(self, token: int, output: SequenceOutput, params: SamplingParams) -> None:
        if self.logprobs is not None and output.logprobs is not None:
            self.logprobs.append(output.logprobs)
        self.safe_chars = output.safe_chars
        if output.stop_string is not None:
            self.stop_reason = output.stop_string
        elif output.finish_reason == "stop" and token in (params.stop_token_ids or ()):
            self.stop_reason = token
        self.tokens.append(token)


class RequestState:
    """An admitted request: its prompt, its leases, and the output of each of its choices."""

    def __init__(
        self,
        request_id: str,
        text: str | None,
        seq_inputs: list[SequenceInput],
        params: SamplingParams,
        claim: Claim,
        arrival_time: float,
        grammar: Grammar | None = None,
    ) -> None:
        self.request_id = request_id
        self.text = text
        self.seq_inputs = seq_inputs  # until they are sent to the loop
        self.grammar = grammar  # likewise
        self.prompt = seq_inputs[0].prompt
        self.priority = seq_inputs[0].priority
        self.max_tokens = seq_inputs[0].max_tokens
        self.params = params
        self.claim = claim
        self.choices = [Choice(seq_input.seq_id, params.logprobs is not None) for seq_input in seq_inputs]
        self.open_choices = len(seq_inputs)
        self.prompt_logprobs = None if params.prompt_logprobs is None else LogprobTable()  # from the first sequence
        self.batch: PoolingBatch | None = None  # of a pooling request, whose choices each run one input after another
        self.clip: Clip | None = None  # of a transcription
        self.cached_tokens = 0
        self.metrics = RequestMetrics(arrival_time)
        self.error: Exception | None = None  # its reader gets it once the request has ended
        self.is_aborted = False
        self.is_closed = False  # it has no reader, so its leases end with it
        self.ended = False  # finished, aborted or failed: the tracker will not write here again
        self.waiter: asyncio.Future[None] | None = None  # set by a reader that has run out of news
