"""Admission control: what a request costs in host memory, and whether there is room for it.

The plan's reserve is cut in two. One half, `reserve`, holds what is leased on arrival: bodies, tokenizing, prompts
and logprobs. When it is full, new requests are refused. The other half holds output tokens. A chat request may run to
the end of the context and seldom does, so its room there is leased only when it starts; until then it waits.
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

from tonnage.core.api.logprobs import LogprobTable
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.budget import Budget, Lease, Reserve
from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.sequences import PlacedImage
from tonnage.core.sizes import KIB
from tonnage.engine.loop.grammars import PARAM, Grammar
from tonnage.text.tokenizer.long_text import PIECE_SCRATCH_BYTES

_REQUEST_BYTES = 3 * KIB  # the request, its reader and its copy of the parameters
_SEQ_BYTES = 5 * KIB  # 3 in the core; the rest is its choice and two detokenizers
_CORE_TOKEN_BYTES = 8
_PROMPT_TOKEN_BYTES = 4  # shared by a request's sequences
OUTPUT_TOKEN_BYTES = _CORE_TOKEN_BYTES + 8  # its id, and its text when it is read
_ENTRY_BYTES = 160  # a token id in logit_bias or a list like it: Python objects here, arrays in the core
_USUAL_ALTERNATIVES = 20
_LISTED_ALTERNATIVE_BYTES = 72  # an int, a float and their two slots
_PHRASE_CHAR_BYTES = 8  # a stop string's character may be held back twice in each sequence, at four bytes


class Claim:
    """One request's leases."""

    def __init__(
        self,
        body: Lease,
        grammar: Lease,
        seqs: Lease,
        prefill: Lease,
        room: Reserve,
        output_bytes: int,
        result_bytes: int = 0,
    ) -> None:
        self.has_started = False
        self._grammar = grammar
        self._body = body
        self._seqs = seqs
        self._prefill = prefill
        self._room = room
        self._output = room.lease(0)
        self._output_bytes = output_bytes
        self._result_bytes = result_bytes  # the part of the output that is a pooling request's results

    def try_start(self) -> bool:
        try:
            # The first grammar takes some of the room for good, which a request that waited may have counted on.
            self._output.resize(min(self._output_bytes, self._room.capacity_bytes))
        except (OverloadedError, InputError):
            return False
        self.has_started = True
        return True

    def grow_grammar(self, size_bytes: int) -> bool:
        """Lease more for its sequences' matchers, up to half of the reserve. Returns whether there was room."""
        wanted_bytes = self._grammar.amount + size_bytes
        if wanted_bytes > self._grammar.budget.capacity // 2:
            return False
        try:
            self._grammar.resize(wanted_bytes)
        except OverloadedError:
            return False
        return True

    def prefilled(self) -> None:
        self._prefill.release()

    def finished(self, output_tokens: int) -> None:
        """Keep only what the unread output takes."""
        self._seqs.release()
        self._grammar.release()
        self._prefill.release()
        self._output.resize(min(self._output.amount, self._result_bytes + output_tokens * OUTPUT_TOKEN_BYTES))

    def vacate(self) -> None:
        """Move a finished request's output to the other half, so that the requests it is kept for can start."""
        try:
            self._body.resize(self._body.amount + self._output.amount)
        except OverloadedError:
            raise OverloadedError(
                "the queue has no room to keep all of this reply: send fewer prompts at a time"
            ) from None
        self._output.release()

    def release(self) -> None:
        for lease in (self._seqs, self._prefill, self._output, self._grammar, self._body):
            lease.release()


class Admission:
    """The budgets that bound the queue: bytes of host memory, sequences, and prompt tokens."""

    def __init__(self, reserve_bytes: int, max_seqs: int, max_queued_tokens: int | None) -> None:
        self.output = Reserve(reserve_bytes // 2)
        self.reserve = Reserve(reserve_bytes - self.output.capacity_bytes - PIECE_SCRATCH_BYTES)
        self._seqs = Budget(max_seqs, "sequences", "lower it, or raise --max-num-queued-reqs")
        self._prefill = Budget(max_queued_tokens or sys.maxsize, "prompt tokens", "raise --max-num-queued-tokens")

    def claim(
        self,
        text: str | None,
        prompt: Sequence[int],
        max_tokens: int,
        params: SamplingParams,
        grammar: Grammar | None = None,
        images: Sequence[PlacedImage] = (),
    ) -> Claim:
        """Lease the request's worst case, or raise: OverloadedError for now, InputError for good."""
        costs = _costs_by_field(text, len(prompt), max_tokens, params)
        costs["prompt"] += sum(_ENTRY_BYTES + sys.getsizeof(image.data) for image in images)
        body_bytes, costliest = _REQUEST_BYTES + sum(costs.values()), max(costs, key=costs.__getitem__)
        output_bytes = params.n * (max_tokens * OUTPUT_TOKEN_BYTES + (grammar.seq_bytes(max_tokens) if grammar else 0))
        self._seqs.require_possible(params.n, "n")
        self.reserve.require_possible(body_bytes, costliest)
        self.output.require_possible(output_bytes, "max_tokens")
        with ExitStack() as undo:
            seqs = undo.enter_context(self._seqs.lease(params.n))
            # A prompt longer than the whole bound is still served, when no other is waiting.
            prefill = undo.enter_context(self._prefill.lease(min(len(prompt), self._prefill.capacity)))
            compiled = undo.enter_context(self.reserve.lease(grammar.request_bytes if grammar else 0, PARAM))
            body = self.reserve.lease(body_bytes)
            undo.pop_all()
        return Claim(body, compiled, seqs, prefill, self.output, output_bytes)

    def claim_batch(
        self, input_bytes: int, seq_tokens: Sequence[int], state_bytes: int, result_bytes: int, param: str
    ) -> Claim:
        """For a pooling request. `sequence_tokens` are the lengths of the longest inputs that may run at a time."""
        body_bytes = _REQUEST_BYTES + input_bytes + len(seq_tokens) * _SEQ_BYTES + sum(seq_tokens) * _CORE_TOKEN_BYTES
        self.reserve.require_possible(body_bytes, param)
        self.output.require_possible(state_bytes + result_bytes, param)
        with ExitStack() as undo:
            seqs = undo.enter_context(self._seqs.lease(len(seq_tokens)))
            prefill = undo.enter_context(self._prefill.lease(min(sum(seq_tokens), self._prefill.capacity)))
            body = self.reserve.lease(body_bytes)
            undo.pop_all()
        return Claim(body, self.reserve.lease(0), seqs, prefill, self.output, state_bytes + result_bytes, result_bytes)


def min_request_bytes(n: int) -> int:
    """What a request of `n` choices holds in the reserve, however short it is."""
    return _REQUEST_BYTES + n * _SEQ_BYTES


def _costs_by_field(text: str | None, prompt_tokens: int, max_tokens: int, params: SamplingParams) -> dict[str, int]:
    seq_bytes = _SEQ_BYTES + prompt_tokens * _CORE_TOKEN_BYTES
    costs = {
        "prompt": sys.getsizeof(text) + prompt_tokens * _PROMPT_TOKEN_BYTES + seq_bytes,
        "n": (params.n - 1) * seq_bytes,
        "stop": params.n * _PHRASE_CHAR_BYTES * sum(map(len, params.stop or ())),
        "bad_words": params.n * _ENTRY_BYTES * sum(map(len, params.bad_words or ())),
    }
    for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        costs[name] = params.n * _ENTRY_BYTES * len(getattr(params, name) or ())
    if params.logprobs is not None:
        costs["logprobs"] = params.n * _logprob_bytes(max_tokens, 1, params.logprobs)
    if params.prompt_logprobs is not None:
        costs["prompt_logprobs"] = _logprob_bytes(prompt_tokens, prompt_tokens, params.prompt_logprobs)
    return costs


def _logprob_bytes(rows: int, rows_per_step: int, alternatives: int) -> int:
    """A step hands its rows over as Python lists, which matter only when --max-logprobs has been raised."""
    listed_bytes = rows_per_step * max(0, alternatives - _USUAL_ALTERNATIVES) * _LISTED_ALTERNATIVE_BYTES
    return rows * LogprobTable.row_bytes(alternatives) + listed_bytes
