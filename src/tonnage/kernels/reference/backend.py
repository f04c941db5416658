"""The reference back end's memory and sampling. A staged buffer is two, as on a GPU, so a missing copy shows."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.sequences import BROKEN_RANK, TokenLogprobs
from tonnage.core.token_mask import tokens_in
from tonnage.kernels.host_memory import HostCopies, allocate_host
from tonnage.kernels.interface import SampleRequest, StagedBuffer, StepSize, Tensor
from tonnage.kernels.reference.program import ReferenceProgram
from tonnage.kernels.torch_weights import TorchPacker


class ReferenceBackend(TorchPacker, HostCopies):
    """The `Backend` in plain torch, against which the others are tested."""

    name = f"reference, torch {torch.__version__}"

    def allocate(self, size_bytes: int) -> Tensor:
        return torch.from_numpy(allocate_host(size_bytes))

    def allocate_staged(self, size_bytes: int) -> StagedBuffer:
        return StagedBuffer(allocate_host(size_bytes), self.allocate(size_bytes))

    def send(self, staged: StagedBuffer, start: int, stop: int) -> None:
        staged.device[start:stop] = torch.from_numpy(staged.host[start:stop])

    def view(self, buffer: Tensor, dtype: Literal["float32", "int32"]) -> Tensor:
        return buffer.view(getattr(torch, dtype))

    def write(self, tensor: Tensor, values: NDArray[np.float32] | NDArray[np.int32]) -> None:
        tensor[...] = torch.from_numpy(values)

    def record(self) -> ReferenceProgram:
        return ReferenceProgram()

    def expect(self, size: StepSize) -> None:
        """Each operation reads its sizes from the batch metadata."""

    def sample(
        self, logits: Tensor, requests: Sequence[SampleRequest], sampled: Tensor
    ) -> Callable[[], list[TokenLogprobs]]:
        results = [
            _report(row, request.target if request.target >= 0 else _choose(row, request), request)
            for row, request in zip(logits, requests, strict=False)
        ]
        sampled[: len(results)] = torch.tensor([result.token for result in results])
        return lambda: results

    def feed(self, tokens: Tensor, sampled: Tensor) -> None:
        tokens[tokens < 0] = sampled[-1 - tokens[tokens < 0]]


def _adjusted(logits: torch.Tensor, request: SampleRequest) -> torch.Tensor:
    logits = logits.clone()
    if request.mask is not None:
        logits[~torch.isin(torch.arange(len(logits)), torch.from_numpy(tokens_in(request.mask)))] = -torch.inf
    if request.bias_tokens is not None:
        logits.index_add_(0, torch.from_numpy(request.bias_tokens), torch.from_numpy(request.bias_values))
    if request.history is not None:
        history = torch.from_numpy(request.history)
        seen = torch.bincount(history, minlength=len(logits)) > 0
        uses = torch.bincount(history[request.prompt_tokens :], minlength=len(logits))
        penalized = torch.where(logits > 0, logits / request.repetition_penalty, logits * request.repetition_penalty)
        logits = torch.where(seen, penalized, logits)
        logits -= uses * request.frequency_penalty + (uses > 0) * request.presence_penalty
    return logits


def _choose(logits: torch.Tensor, request: SampleRequest) -> int:
    logits = _adjusted(logits, request)
    if request.temperature == 0 or not logits.max().isfinite():
        return int(logits.argmax())
    weights = (logits.double() / request.temperature).softmax(0)
    weights[weights < request.min_p * weights.max()] = 0
    if 0 < request.top_k < len(weights):
        weights[weights < weights.topk(request.top_k).values[-1]] = 0
    if request.top_p < 1:
        ranked = weights.sort(descending=True).values
        weights[weights < ranked[int((ranked.cumsum(0) < request.top_p * ranked.sum()).sum())]] = 0
    ends = weights.cumsum(0)
    return int((ends <= request.uniform * ends[-1]).sum())


def _report(logits: torch.Tensor, token: int, request: SampleRequest) -> TokenLogprobs:
    if not (logits < torch.inf).all():
        return TokenLogprobs(token, 0.0, BROKEN_RANK, [], [])
    if request.top_count < 0:
        return TokenLogprobs(token, 0.0, 0, [], [])
    logprobs = logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[: request.top_count]
    rank = 1 + int((logits > logits[token]).sum())
    return TokenLogprobs(token, float(logprobs[token]), rank, top.tolist(), logprobs[top].tolist())
