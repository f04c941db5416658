"""The host's side of attention: a launch and a tile for prefill, and another for the spans that decode."""

from typing import Any

import torch

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.attention_kernels import attend_tiles, merge_splits
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Operand, Operation, Scratch, Work, power_of_two
from tonnage.kernels.cuda.numbers import NATIVE_FP8_ARCHITECTURE
from tonnage.kernels.cuda.pages import cache_arguments, span_arguments
from tonnage.kernels.cuda.tiles import attention_tile
from tonnage.kernels.interface import PagedCache, StepSize

_FEW_SPLITS, _MOST_SPLITS = 8, 64
_LEAST_SPLIT_KEYS = {False: 512, True: 128}  # by whether it decodes; fewer cost more to merge than they save
_MERGED_VALUES = 8192  # in a program of the second kernel: 64 registers for each thread of four warps


def attend(
    device: Device,
    scratch: Scratch,
    out: torch.Tensor,
    log_sums: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    scale: float,
    window: int | None,
    cap: float | None,
    merge: bool,
    causal: bool,
) -> Operation:
    chip, (heads, size, latent) = device.chip, cache.shape
    group, values = queries.shape[1] // size // heads, latent or size
    rest = max(16, power_of_two(size - latent)) if latent else 0
    capacity = scratch.capacity("sums", torch.float32) // (values + 1)
    room = scratch.take("sums", torch.float32, capacity * (values + 1))

    def launch(following: Operand | None, decodes: bool) -> Work:
        tile = attention_tile(chip, 4 if cache.dtype == "fp32" else 2, values, rest, group if decodes else None)
        most_splits = min(_MOST_SPLITS, _MERGED_VALUES // tile.depth) if decodes else _FEW_SPLITS
        programs = min(chip.processors * tile.programs, capacity // tile.vectors)
        shared: dict[str, Any] = span_arguments(cache) | {
            "out": out, "log_sums": log_sums, "operand": following and following.buffer,
            "parts": room, "part_log_sums": room[capacity * values :], "window": min(window or 2**30, 2**30),
            "out_row": out.stride(0), "log_sums_row": log_sums.stride(0),
            "GROUP": group, "VALUES": values, "MERGE": merge, "STORES": not (following and following.suffices),
            "DECODES": decodes, "CAUSAL": causal, "QUERIES": tile.vectors, "KEYS": tile.outputs,
            "LEAST_KEYS": _LEAST_SPLIT_KEYS[decodes], "DEPTH": tile.depth,
        }  # fmt: skip
        attention = Kernel(
            device, attend_tiles, warps=tile.warps, stages=tile.stages, **shared, **cache_arguments(cache),
            queries=queries, queries_row=queries.stride(0), scale=float(scale), cap=float(cap) if cap else None,
            REST=rest, NATIVE_FP8=cache.dtype == "fp8_e4m3" and chip.architecture >= NATIVE_FP8_ARCHITECTURE,
        )  # fmt: skip
        mergings = []  # a kernel that has room for many splits is slow on few
        for splits in sorted({_FEW_SPLITS, most_splits}):
            some = min(tile.vectors, max(1, _MERGED_VALUES // 2 // (splits * tile.depth)))
            kernel = Kernel(device, merge_splits, **shared, most_splits=2, SPLITS=splits, SOME=some)
            mergings.append((splits, some, kernel))

        def run(step: StepSize) -> None:
            if tiles := heads * _most_tiles(step, group, tile.vectors, decodes):
                splits = max(1, min(most_splits, programs // tiles))
                attention.start((tiles, splits, 1))
                if splits > 1:
                    _, some, merging = next(each for each in mergings if splits <= each[0])
                    merging.start((tiles, ceil_div(min(tile.vectors, group * step.longest_span), some), 1), splits)

        return run

    return Operation(lambda _, following: [launch(following, False), launch(following, True)], gives=out)


def _most_tiles(step: StepSize, group: int, tile_queries: int, decodes: bool) -> int:
    """For each key head, in the spans of one row, or in the longer ones."""
    prefills = step.longest_span > 1
    if decodes:
        return (step.sequences - prefills) * ceil_div(group, tile_queries)
    long_spans = min(step.sequences, step.rows - step.sequences - step.longest_span + 2) if prefills else 0
    return ((step.rows - step.sequences + long_spans) * group + long_spans * (tile_queries - 1)) // tile_queries
