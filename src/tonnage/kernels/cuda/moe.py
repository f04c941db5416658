"""MoE routing: choosing each row's experts, and sorting the choices by expert. The host never learns them."""

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Scratch, Work, power_of_two
from tonnage.kernels.cuda.numbers import INFINITY, sigmoid
from tonnage.kernels.interface import Routes
from tonnage.spec.sublayers.mlps import Routing

_SCORES = 512  # of a program. Choosing is a chain of reductions, which are quickest within a warp or two.
_CHOICES = 1024


@triton.jit
def _first_best(ranks, index, COUNT: tl.constexpr):
    """Of each row: the highest rank, and the lowest index that has it."""
    best = tl.max(ranks, 1)
    return best, tl.min(tl.where(ranks == best[:, None], index, COUNT), 1)


@triton.jit
def _choose_experts(
    rows, weights, chosen, logits, bias, scales, logits_row, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PICKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, expert = (row < tl.load(rows))[:, None], tl.arange(0, COLUMNS)[None, :]
    real = expert < EXPERTS
    x = tl.where(real, tl.load(logits + row[:, None] * logits_row + expert, live & real, 0.0), -INFINITY)
    if SIGMOID:
        scores = sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + expert, real, 0.0)
    ranks = tl.where(real, tl.where(ranks > -1e30, ranks, -1e30), -INFINITY)  # even NaNs lead to real experts

    if TOP_GROUPS < GROUPS:
        group, merits = expert // (EXPERTS // GROUPS), tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
        for each in range(GROUPS):
            left, merit = tl.where(group == each, ranks, -INFINITY), tl.zeros((ROWS,), tl.float32)
            for _ in tl.static_range(GROUP_BEST):
                best, index = _first_best(left, expert, COLUMNS)
                left, merit = tl.where(expert == index[:, None], -INFINITY, left), merit + best
            merits = tl.where(group == each, merit[:, None], merits)
        for _group in range(TOP_GROUPS):
            _best, best_group = _first_best(merits, group, COLUMNS)
            merits = tl.where(group == best_group[:, None], -INFINITY, merits)
        ranks = tl.where(merits == -INFINITY, ranks, -2e30)  # the groups that are left out rank last

    pick = tl.arange(0, PICKS)[None, :]
    picked, shares = tl.zeros((ROWS, PICKS), tl.int32), tl.zeros((ROWS, PICKS), tl.float32)
    for choice in range(TOP_K):
        _rank, winner = _first_best(ranks, expert, COLUMNS)
        won = expert == winner[:, None]
        picked = tl.where(pick == choice, winner[:, None], picked)
        shares = tl.where(pick == choice, tl.sum(tl.where(won, scores, 0.0), 1)[:, None], shares)
        ranks = tl.where(won, -INFINITY, ranks)
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + picked)
    tl.store(weights + row[:, None] * TOP_K + pick, shares * scale, live & (pick < TOP_K))
    tl.store(chosen + row[:, None] * TOP_K + pick, picked, live & (pick < TOP_K))


@triton.jit
def _sort_choices(rows, order, starts, chosen, TOP_K: tl.constexpr, CHOICES: tl.constexpr):
    """A program for each expert counts the choices that come before its own, and then lists those."""
    expert, total = tl.program_id(0), tl.load(rows) * TOP_K
    earlier = tl.zeros((CHOICES,), tl.int32)
    for first in range(0, total, CHOICES):
        number = first + tl.arange(0, CHOICES)
        earlier += (tl.load(chosen + number, number < total, expert) < expert).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(starts + expert, place)
    for first in range(0, total, CHOICES):
        number = first + tl.arange(0, CHOICES)
        own = (tl.load(chosen + number, number < total, -1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, number, own != 0)
        place += tl.sum(own, 0)
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, total)


def moe_route(
    device: Device,
    scratch: Scratch,
    rows: torch.Tensor,
    routes: Routes,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    scales: torch.Tensor | None,
) -> tuple[Work, Work]:
    experts, chosen = logits.shape[1], scratch.take("sums", torch.int32, len(routes.order))
    columns = power_of_two(experts)
    tile_rows = max(1, _SCORES // columns)
    choosing = Kernel(
        device, _choose_experts, warps=2, rows=rows, weights=routes.weights, chosen=chosen, logits=logits, bias=bias,
        scales=scales, logits_row=logits.stride(0), scale=float(routing.scale), EXPERTS=experts, TOP_K=routing.top_k,
        SIGMOID=routing.score == "sigmoid", NORMALIZE=routing.normalize, GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups, GROUP_BEST=routing.group_best,
        ROWS=tile_rows, COLUMNS=columns, PICKS=power_of_two(routing.top_k),
    )  # fmt: skip
    sorting = Kernel(
        device, _sort_choices, rows=rows, order=routes.order, starts=routes.starts, chosen=chosen,
        TOP_K=routing.top_k, CHOICES=_CHOICES,
    )  # fmt: skip
    return choosing.over(lambda size: (ceil_div(size.rows, tile_rows), 1, 1)), sorting.over(lambda _: (experts, 1, 1))
