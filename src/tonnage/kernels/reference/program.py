"""The reference kernels: each operation as its equation, in fp32."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec

import torch
from torch.nn import functional

from tonnage.kernels.interface import (
    L2_EPS,
    DeltaInputs,
    Expansion,
    NormWeight,
    PackedMatrix,
    PagedCache,
    PagedState,
    Routes,
    ScanInputs,
    Tensor,
    Update,
    require_rms,
)
from tonnage.kernels.reference.pages import read_page, write_token
from tonnage.kernels.torch_weights import weights_of
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu, Routing
from tonnage.spec.sublayers.rope import Rope

_P = ParamSpec("_P")
_QUERY_BLOCK = 16  # rows whose scores are held at once

_ACTIVATIONS: dict[Activation | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
}


def _recorded(
    operation: Callable[Concatenate["ReferenceProgram", _P], None],
) -> Callable[Concatenate["ReferenceProgram", _P], None]:
    def record(self: "ReferenceProgram", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        self.calls.append(lambda: operation(self, *args, **kwargs))

    return record


class ReferenceProgram:
    """A `Program` that is a list of Python closures."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], None]] = []

    def __len__(self) -> int:
        return len(self.calls)

    def run(self, first: int, last: int) -> None:
        for call in self.calls[first:last]:
            call()

    def prepare(self, hooks: Sequence[int], *, decodes: bool = False) -> None:
        """It compiles nothing."""

    def look_up(self, table: PackedMatrix, places: torch.Tensor) -> torch.Tensor:
        """With `multiply`, this is all that reads a matrix's weights."""
        return weights_of(table)[places]

    def multiply(self, x: torch.Tensor, weight: PackedMatrix, expert: int) -> torch.Tensor:
        return x @ weights_of(weight, expert).T

    @_recorded
    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix, update: Update = "set") -> None:
        places = tokens[: int(rows)] - table.spec.parts[0].start
        here = (places >= 0) & (places < table.spec.rows)
        _update(out[: int(rows)], torch.where(here[:, None], self.look_up(table, places * here), 0), update)

    @_recorded
    def exchange(self, rows: Tensor, collective: Callable[[int], None]) -> None:
        collective(int(rows))

    @_recorded
    def linear(
        self,
        rows: Tensor,
        out: Tensor,
        x: Tensor,
        weight: PackedMatrix,
        *,
        select: Tensor | None = None,
        routes: Routes | None = None,
        norm: NormWeight | None = None,
        activation: Activation | ClampedSwiglu | None = None,
        cap: float | None = None,
        update: Update = "set",
        spends: bool = False,
    ) -> None:
        require_rms(norm)
        count, experts = int(rows), len(weight.data)
        source, x = x, _normalized(x[:count] if select is None else x[select[:count]], norm)
        choices = out.shape[1] if out.ndim == 3 else 1
        x = x.reshape(count, -1, x.shape[-1]).expand(-1, choices, -1).flatten(0, 1)
        y = torch.zeros(len(x), weight.spec.outputs)
        for expert in range(experts):
            own = (
                routes.order[routes.starts[expert] : routes.starts[expert + 1]]
                if routes
                else slice(expert, None, experts)
            )
            y[own] = self.multiply(x[own], weight, expert) + (0 if weight.bias is None else weight.bias[expert])
        if isinstance(activation, ClampedSwiglu):
            y = _clamped_swiglu(y, activation)
        else:
            y = _gated(y, activation) if weight.spec.gated else _ACTIVATIONS[activation](y)
        updated = out[:count].clone()
        _update(updated, (cap * (y / cap).tanh() if cap else y).view_as(updated), update)
        listed = torch.isin(torch.arange(len(y)), routes.order[: routes.starts[-1]]) if routes else None
        out[:count] = updated if listed is None else updated.where(listed.view(count, choices, 1), out[:count])
        if spends:  # so that tests notice a later read
            source[:count] = torch.nan

    @_recorded
    def norm_add(
        self, rows: Tensor, out: Tensor, x: Tensor, *, norm: NormWeight | None = None, scale: float = 1, keep: float = 0
    ) -> None:
        y = scale * _normalized(x[: int(rows)], norm)
        out[: int(rows)] = keep * out[: int(rows)] + y if keep else y

    @_recorded
    def act_and_mul(self, rows: Tensor, out: Tensor, x: Tensor, activation: Activation) -> None:
        x = x[: int(rows)]
        out[: int(rows)] = _gated(x, activation) if x.shape[1] > out.shape[1] else _ACTIVATIONS[activation](x)

    @_recorded
    def moe_route(
        self,
        rows: Tensor,
        routes: Routes,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        scales: Tensor | None = None,
    ) -> None:
        logits = logits[: int(rows)]
        scores = logits.sigmoid() if routing.score == "sigmoid" else logits.softmax(-1)
        ranks = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
        group_order = _best_first(ranks.topk(routing.group_best).values.sum(-1))
        kept = group_order.argsort() < routing.top_groups
        experts = _best_first(ranks.masked_fill(~kept[..., None], -torch.inf).flatten(1))[:, : routing.top_k]
        weights = scores.gather(1, experts)
        if routing.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        routes.weights[: len(weights)] = weights * routing.scale * (1 if scales is None else scales[experts])
        routes.order[: experts.numel()] = experts.flatten().argsort(stable=True)
        routes.starts[:] = (experts.flatten() < torch.arange(len(routes.starts))[:, None]).sum(-1)

    @_recorded
    def moe_combine(self, rows: Tensor, out: Tensor, expert_out: Tensor, routes: Routes, update: Update) -> None:
        count = int(rows)
        _update(out[:count], torch.einsum("rc,rcv->rv", routes.weights[:count], expert_out[:count]), update)

    @_recorded
    def rope_cos_sin(self, rows: Tensor, out: Tensor, positions: Tensor, lengths: Tensor, rope: Rope) -> None:
        short, long = torch.tensor(rope.frequencies), torch.tensor(rope.long_frequencies or rope.frequencies)
        by_pair = positions[list(rope.axes)].T if rope.axes else positions[:, None]
        angles = by_pair[: int(rows)] * torch.where(lengths[: int(rows), None] > rope.short_tokens, long, short)
        out[: int(rows)] = torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.amplitude

    @_recorded
    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cos_sin: Tensor | None,
        rope: Rope,
        cache: PagedCache,
    ) -> None:
        pairs, nope_dim = torch.arange(len(rope.frequencies)), cache.shape.latent
        first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
        for rows, positions, slots in _sequences(cache):
            q, *stored = (
                p[rows].unflatten(1, (-1, cache.shape.size)) for p in (queries, keys, values) if p is not None
            )
            if rope.frequencies:
                assert cos_sin is not None
                cos, sin = cos_sin[rows, None].chunk(2, dim=-1)
                for heads in (vectors[..., nope_dim:] for vectors in (q, *stored[:1])):
                    a, b = heads[..., first], heads[..., second]
                    heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
            if keys is None:
                continue
            for position, pair in zip(positions.tolist(), torch.stack(stored, dim=1), strict=True):
                write_token(cache, slots[position // PAGE_TOKENS], position % PAGE_TOKENS, pair)

    @_recorded
    def linear_attention(self, out: Tensor, qkv: Tensor, state: PagedState, decays: Sequence[float]) -> None:
        size = out.shape[1] // len(decays)
        for rows, head, s in _state_blocks(state, len(decays), size, size):
            for row in rows:
                q, k, v = qkv[row].view(-1, 3, size)[head]
                s[:] = decays[head] * s + torch.outer(k, v)
                out[row].view(-1, size)[head] = q @ s

    @_recorded
    def causal_conv(
        self, x: Tensor, weights: Tensor, state: PagedState, activation: Activation | None, bias: Tensor | None = None
    ) -> None:
        (_, groups, channels), taps = x.shape, len(weights)
        for rows, group, history in _state_blocks(state, groups, taps - 1, channels):
            inputs = torch.cat([history, x[rows, group]])
            history[:] = inputs[len(rows) :]
            y = torch.einsum("rct,tc->rc", inputs.unfold(0, taps, 1), weights.view(taps, groups, -1)[:, group])
            x[rows, group] = _ACTIVATIONS[activation](y if bias is None else y + bias.view(groups, -1)[group])

    @_recorded
    def gated_delta_rule(self, out: Tensor, inputs: DeltaInputs, state: PagedState) -> None:
        _, key_heads, group = inputs.b.shape
        key_dim, value_dim = inputs.k.shape[2], out.shape[2] // group
        for rows, head, s in _state_blocks(state, key_heads * group, key_dim, value_dim):
            key_head, place = divmod(head, group)
            columns = slice(place * value_dim, (place + 1) * value_dim)
            queries, keys = (_unit_length(x[rows, key_head]) for x in (inputs.q, inputs.k))
            betas = inputs.b[rows, key_head, place].sigmoid()
            steps = functional.softplus(inputs.a[rows, key_head, place] + inputs.dt_bias[head])
            decays = (-inputs.a_log[head].exp() * steps).exp()
            for row, q, k, beta, decay in zip(rows, queries, keys, betas, decays, strict=True):
                s *= decay
                s += beta * torch.outer(k, inputs.v[row, key_head, columns] - k @ s)
                out[row, key_head, columns] = q @ s / key_dim**0.5

    @_recorded
    def selective_scan(self, out: Tensor, inputs: ScanInputs, state: PagedState) -> None:
        _, groups, group_heads = inputs.dt.shape
        state_dim, head_dim = inputs.b.shape[2], out.shape[2] // group_heads
        for rows, head, s in _state_blocks(state, groups * group_heads, state_dim, head_dim):
            group, place = divmod(head, group_heads)
            own = (slice(rows.start, rows.stop), group, slice(place * head_dim, (place + 1) * head_dim))
            steps = functional.softplus(inputs.dt[rows, group, place] + inputs.dt_bias[head])
            steps = steps.clamp(inputs.min_dt, inputs.max_dt)
            decays, x = (-inputs.a_log[head].exp() * steps).exp(), inputs.x[own]
            y = inputs.d[head] * x
            for i, (b, c) in enumerate(zip(inputs.b[rows, group] * steps[:, None], inputs.c[rows, group], strict=True)):
                s[:] = decays[i] * s + torch.outer(b, x[i])
                y[i] += c @ s
            out[own] = y * functional.silu(inputs.z[own])

    @_recorded
    def apply_gate(
        self, rows: Tensor, out: Tensor, gates: Tensor, activation: Activation | None, *, norm: NormWeight | None = None
    ) -> None:
        x = out[: int(rows)]
        runs = x.unflatten(-1, (-1, len(norm.scale))) if norm else x
        x[:] = _normalized(runs, norm).reshape(x.shape) * _ACTIVATIONS[activation](gates[: int(rows)])

    @_recorded
    def attend(
        self,
        out: Tensor,
        lse: Tensor,
        queries: Tensor,
        cache: PagedCache,
        *,
        scale: float,
        window: int | None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        distance_bias: Tensor | None = None,
        merge: bool = False,
        causal: bool = True,
        last_visible: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> None:
        heads, size, latent = cache.shape
        for rows, positions, slots in _sequences(cache):
            q = queries[rows].unflatten(1, (-1, size))
            stored = [torch.empty(0, 1 if latent else 2, heads, size), *(read_page(cache, s) for s in slots.values())]
            at = torch.tensor([n * PAGE_TOKENS + i for n in slots for i in range(PAGE_TOKENS)], dtype=torch.int64)
            written = at <= positions[-1]
            pairs = torch.cat(stored)[written]
            k, v = pairs[:, 0], pairs[:, 0, :, :latent] if latent else pairs[:, 1]
            last = last_visible[rows] if last_visible is not None else positions if causal else positions[-1:]
            hidden = at[written] > last.expand(len(q))[:, None]
            if window:
                hidden |= positions[:, None] - at[written] >= window
            if window and not causal:
                hidden |= at[written] - positions[:, None] >= window
            results = []
            for some, mask, own in zip(*(torch.split(x, _QUERY_BLOCK) for x in (q, hidden, positions)), strict=True):
                bias = None if distance_bias is None else _by_distance(distance_bias, at[written] - own[:, None])
                results.append(_attention(some, k, v, mask, scale, cap, bias))
            result, row_lse = (torch.cat(each) for each in zip(*results, strict=True))
            if sinks is not None:
                out[rows], lse[rows] = 0, sinks
            if merge or sinks is not None:
                both = torch.stack([lse[rows], row_lse])
                old_share, new_share = _softmax(both, 0)[..., None]
                result = old_share * out[rows].view_as(result) + new_share * result
                row_lse = both.logsumexp(0)
            out[rows], lse[rows] = result.flatten(1), row_lse


def _by_distance(table: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
    """[row, head, key], from a table of [head, distance] and the distances of [row, key]."""
    reach = table.shape[1] // 2
    return table[:, reach + distances.clamp(-reach, reach)].transpose(0, 1)


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    hidden: torch.Tensor,
    scale: float,
    cap: float | None,
    bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and the log-sum-exp, by row and head. A group of adjacent query heads shares each key head."""
    scores = torch.einsum("qhgd,khd->qhgk", torch.unflatten(q, 1, (k.shape[1], -1)), k) * scale
    if cap:
        scores = cap * (scores / cap).tanh()
    if bias is not None:
        scores = scores + bias.reshape(scores.shape)
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    return torch.einsum("qhgk,khd->qhgd", _softmax(scores, -1), v).flatten(1, 2), scores.logsumexp(-1).flatten(1)


def _softmax(scores: torch.Tensor, dim: int) -> torch.Tensor:
    """A masked score weighs 0, even where all are masked."""
    return scores.softmax(dim).masked_fill(scores == -torch.inf, 0)


def _normalized(x: torch.Tensor, norm: NormWeight | None) -> torch.Tensor:
    if norm and norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.scale, norm.bias, norm.eps)
    return functional.rms_norm(x, x.shape[-1:], eps=norm.eps) * norm.scale if norm else x


def _unit_length(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _gated(x: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate) * up


def _clamped_swiglu(x: torch.Tensor, swiglu: ClampedSwiglu) -> torch.Tensor:
    gate, up = x.clamp(max=swiglu.limit).chunk(2, dim=-1)
    return gate * torch.sigmoid(swiglu.alpha * gate) * (up.clamp(min=-swiglu.limit) + 1)


def _update(out: torch.Tensor, y: torch.Tensor, update: Update) -> None:
    out[:] = y if update == "set" else out + y if update == "add" else out * y


def _best_first(scores: torch.Tensor) -> torch.Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


def _state_blocks(state: PagedState, blocks: int, *shape: int) -> Iterator[tuple[range, int, torch.Tensor]]:
    """For each sequence and block: the rows, the block's number, and its values, which start as zeros."""
    page_blocks = state.pages.shape[1] // state.block_bytes
    for span in range(int(state.span_count)):
        first_row, rows, position = state.spans[span].tolist()
        for block in range(blocks):
            page, place = divmod(state.first_block + block, page_blocks)
            memory = state.pages[int(state.slots[span, page]), place * state.block_bytes :]
            values = memory[: 4 * math.prod(shape)].view(torch.float32).view(shape)
            if position == 0:
                values[:] = 0
            yield range(first_row, first_row + rows), block, values


def _sequences(cache: PagedCache) -> Iterator[tuple[slice, torch.Tensor, dict[int, int]]]:
    """Each sequence's rows, their positions, and the slots of its pages that are here, by page number."""
    for index in range(int(cache.span_count)):
        first_row, rows, position = cache.spans[index].tolist()
        offset, first_page, pages = cache.ranges[index].tolist()
        listed = enumerate(cache.slots[offset : offset + pages].tolist(), first_page)
        slots = {number: slot for number, slot in listed if slot >= 0}
        yield slice(first_row, first_row + rows), torch.arange(position, position + rows), slots
