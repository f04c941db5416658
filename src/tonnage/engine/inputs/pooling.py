"""A pooling model's inputs to a request that is checked, tokenized and admitted."""

import dataclasses
import heapq
from collections.abc import Iterable, Mapping
from typing import Any

from tonnage.core.api.pooling_params import PoolingParams
from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
from tonnage.core.errors import InputError
from tonnage.core.sequences import Adapter
from tonnage.engine.frontend.pooling_batch import Input, PoolingBatch
from tonnage.engine.frontend.pooling_head import PoolingHead
from tonnage.engine.frontend.request_state import RequestState
from tonnage.engine.inputs.pooling_encoder import PoolingEncoder, Tokenizing
from tonnage.engine.inputs.processor import InputProcessor, ProcessedInput, Submission
from tonnage.engine.inputs.served_model import ServedModel

_INPUT_BYTES = 256  # its tuple and its array, its place among the results, and its score and rank in a reply
_TOKEN_BYTES = 5  # an array keeps some room to grow
_STEPS_AHEAD = (
    3  # of a request's inputs, this many steps' worth are sequences: enough to fill every step, even on a GPU
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A batch of prompts or pairs that are pooled as one request. It goes in place of a prompt."""

    items: Iterable[Any]
    count: int
    param: str  # the field that they came from
    cache_salt: str | None = None
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for pairs


@dataclasses.dataclass(frozen=True)
class _PoolingInput(ProcessedInput):
    batch: PoolingBatch
    input_bytes: int
    param: str


class PoolingProcessor(InputProcessor[_PoolingInput]):
    """The input processor of a pooling model."""

    def __init__(self, model: ServedModel, head: PoolingHead) -> None:
        super().__init__(model)
        self._head = head
        self._no_output = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)

    def admit(self, processed: _PoolingInput, request_id: str, arrival_time: float) -> RequestState:
        """Everything that the request will need is leased now, so none of its later sequences can be refused."""
        batch, head = processed.batch, self._head
        longest = heapq.nlargest(self._width(batch), batch.inputs, key=lambda each: len(each.tokens))
        # The core holds each sequence's states, and the head makes a few temporaries of one sequence's.
        values = sum(map(batch.rows_of, longest)) * head.hidden_size + 4 * batch.rows_of(longest[0]) * head.widest
        claim = self.admission.claim_batch(
            processed.input_bytes,
            [len(each.tokens) for each in longest],
            4 * values,
            batch.result_bytes,
            processed.param,
        )
        seq_inputs = [seq_input for _ in longest if (seq_input := batch.next_input(processed.priority))]
        request = RequestState(request_id, None, seq_inputs, processed.params, claim, arrival_time)
        request.batch = batch
        return request

    def _process(self, asked: Submission, adapter: Adapter | None) -> _PoolingInput:
        """Every input is checked before the first one runs."""
        if not isinstance(asked.params, PoolingParams):
            raise self._refusal(asked)
        params, pooler = asked.params.clone(), self._head.pooler
        task = params.task or pooler.tasks[0]
        self._model.config.require(task)
        if params.dimensions and (reason := pooler.why_not_cut_to(params.dimensions, self._head.hidden_size)):
            raise InputError(f"dimensions is {params.dimensions}, but {reason}", "dimensions")
        activates = pooler.activates if params.activates is None else params.activates
        given = asked.prompt if isinstance(asked.prompt, Inputs) else Inputs([asked.prompt], 1, "prompt")
        keep_tokens = self.encoder.tokens_to_keep(params.truncate_prompt_tokens, reply_tokens=0)
        side, is_rendered = asked.truncation_side or self._model.tokenizer.truncation_side, given.param == "messages"
        wishes = Tokenizing(
            asked.add_special_tokens,
            keep_tokens,
            side,
            given.cache_salt,
            given.template_kwargs,
            is_rendered,
            params.prompt_name,
        )
        encoder = PoolingEncoder(self._model, self.admission.reserve, self.renderer, wishes)
        inputs, input_bytes = self._encode(given, encoder)
        batch = PoolingBatch(
            inputs,
            self._head,
            "all" if task.startswith("token_") else pooler.pooling,
            params.dimensions or pooler.dimensions or self._head.outputs,
            # A cosine is the product of two unit vectors.
            activates or (task == "score" and not pooler.labels and pooler.similarity == "cosine"),
        )
        return _PoolingInput(self._no_output, asked.priority, batch, input_bytes, given.param)

    def _width(self, batch: PoolingBatch) -> int:
        """How many inputs are sequences at a time. Other requests take their turns between these."""
        args, tokens = self._model.args, sum(len(each.tokens) for each in batch.inputs)
        filling = _STEPS_AHEAD * self._model.plan.step.rows * len(batch.inputs) // tokens
        return min(max(2, filling), args.max_num_seqs, args.max_num_queued_reqs)

    def _encode(self, given: Inputs, encoder: PoolingEncoder) -> tuple[list[Input], int]:
        """The inputs, and the bytes that they take."""
        if not given.count:
            raise InputError(f"{given.param} is empty: give at least one text", given.param)
        inputs = []
        with self.admission.reserve.lease(given.count * _INPUT_BYTES, given.param) as lease:
            for index, item in enumerate(given.items):
                try:
                    inputs.append(encoder.input(item))
                except InputError as error:
                    param = given.param if error.param == "prompt" else error.param
                    place = f" (The input at index {index}.)" if given.count > 1 else ""
                    raise InputError(f"{error}{place}", param) from None
                lease.resize(lease.amount + len(inputs[-1].tokens) * _TOKEN_BYTES, given.param)
            return inputs, lease.amount
