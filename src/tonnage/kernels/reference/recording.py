"""Each operation as its equation, in fp32."""

import functools
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec

import torch
from torch.nn import functional

from tonnage.kernels.interface import NormWeight, PackedMatrix, PagedCache, Tensor
from tonnage.kernels.reference.storage import read_page, weights_of, write_token
from tonnage.models.rope import Rope
from tonnage.models.spec import Activation
from tonnage.planner.cache import PAGE_TOKENS

_P = ParamSpec("_P")

_ACTIVATIONS: dict[Activation | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def _recorded(
    operation: Callable[Concatenate["ReferenceRecording", _P], None],
) -> Callable[Concatenate["ReferenceRecording", _P], None]:
    def record(self: "ReferenceRecording", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        self.calls.append(lambda: operation(self, *args, **kwargs))

    return record


class ReferenceRecording:
    def __init__(self) -> None:
        self.calls: list[Callable[[], None]] = []

    def __len__(self) -> int:
        return len(self.calls)

    def run(self, first: int, last: int) -> None:
        for call in self.calls[first:last]:
            call()

    @_recorded
    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix) -> None:
        out[: int(rows)] = weights_of(table)[tokens[: int(rows)]]

    @_recorded
    def linear(
        self,
        rows: Tensor,
        out: Tensor,
        x: Tensor,
        weight: PackedMatrix,
        *,
        select: Tensor | None = None,
        norm: NormWeight | None = None,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        count = int(rows)
        x = x[:count] if select is None else x[select[:count]]
        if norm is not None:
            x = functional.rms_norm(x, x.shape[-1:], norm.scale, norm.eps)
        y = functional.linear(x, weights_of(weight).float(), weight.bias)
        if weight.spec.gated:
            gate, up = y.chunk(2, dim=-1)
            y = _ACTIVATIONS[activation](gate) * up
        else:
            y = _ACTIVATIONS[activation](y)
        out[:count] = out[:count] + y if accumulate else y

    @_recorded
    def angles(self, rows: Tensor, out: Tensor, positions: Tensor, rope: Rope) -> None:
        angles = torch.outer(positions[: int(rows)].float(), torch.tensor(rope.frequencies))
        out[: int(rows)] = torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.amplitude

    @_recorded
    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor, rope: Rope, cache: PagedCache
    ) -> None:
        pairs = torch.arange(len(rope.frequencies))
        first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
        for rows, positions, slots in _sequences(cache):
            cos, sin = angles[rows, None].chunk(2, dim=-1)
            q, k, v = (part[rows].unflatten(1, (-1, cache.head_dim)) for part in (queries, keys, values))
            for heads in (q, k):
                a, b = heads[..., first], heads[..., second]
                heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
            for position, pair in zip(positions.tolist(), torch.stack([k, v], dim=1), strict=True):
                write_token(cache, slots[position // PAGE_TOKENS], position % PAGE_TOKENS, pair)

    @_recorded
    def attend(
        self,
        out: Tensor,
        log_sums: Tensor,
        queries: Tensor,
        cache: PagedCache,
        *,
        scale: float,
        window: int | None,
        merge: bool = False,
    ) -> None:
        for rows, positions, slots in _sequences(cache):
            q = queries[rows].unflatten(1, (-1, cache.head_dim))
            stored = [torch.empty(0, 2, cache.heads, cache.head_dim), *(read_page(cache, s) for s in slots.values())]
            at = torch.tensor([n * PAGE_TOKENS + i for n in slots for i in range(PAGE_TOKENS)], dtype=torch.int64)
            written = at <= positions[-1]
            k, v = torch.cat(stored)[written].repeat_interleave(q.shape[1] // cache.heads, dim=2).unbind(1)
            age = positions[:, None, None] - at[written]
            hidden = (age < 0) | (age >= window) if window else age < 0
            scores = (torch.einsum("qhd,khd->qhk", q, k) * scale).masked_fill(hidden, -torch.inf)
            result = torch.einsum("qhk,khd->qhd", scores.softmax(-1).nan_to_num(), v)
            log_sum = scores.logsumexp(-1)
            if merge:
                both = torch.stack([log_sums[rows], log_sum])
                old_share, new_share = both.softmax(0).nan_to_num()[..., None]
                result = old_share * out[rows].view_as(result) + new_share * result
                log_sum = both.logsumexp(0)
            out[rows], log_sums[rows] = result.flatten(1), log_sum


def _sequences(cache: PagedCache) -> Iterator[tuple[slice, torch.Tensor, dict[int, int]]]:
    """Each sequence's rows, their positions, and the slots of its pages that are here, by page number."""
    for index in range(int(cache.span_count)):
        first_row, rows, position = cache.spans[index].tolist()
        offset, first_page, pages = cache.ranges[index].tolist()
        listed = enumerate(cache.slots[offset : offset + pages].tolist(), first_page)
        slots = {number: slot for number, slot in listed if slot >= 0}
        yield slice(first_row, first_row + rows), torch.arange(position, position + rows), slots
