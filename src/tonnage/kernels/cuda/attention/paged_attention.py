"""The host's side of paged attention: a launch and a tile for prefill, and another for the spans that decode.

Where tiles are too few to fill the chip, the grid has room to split their keys among several programs. Each tile then
takes as many splits as its own keys are worth, so one CUDA graph serves short sequences and long ones.
"""

from typing import Any

import torch

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.attention.attention_kernels import attend_tiles, merge_splits
from tonnage.kernels.cuda.attention.pages import cache_arguments, span_arguments
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Operand, Operation, Scratch, Work, power_of_two
from tonnage.kernels.cuda.numbers import NATIVE_FP8_ARCHITECTURE
from tonnage.kernels.cuda.tiles import attention_tile, has_tensor_cores
from tonnage.kernels.interface import PagedCache, StepSize

_FEW_SPLITS, _MAX_SPLITS = 8, 64
_MIN_SPLIT_KEYS = {False: 512, True: 128}  # by whether it decodes; fewer cost more to merge than they save
_MERGED_VALUES = 16384  # in a program of the second kernel: 64 registers for each thread of eight warps


def attend(
    device: Device,
    scratch: Scratch,
    out: torch.Tensor,
    lse: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: torch.Tensor | None,
    distance_bias: torch.Tensor | None,
    merge: bool,
    causal: bool,
    last_visible: torch.Tensor | None,
) -> Operation:
    if distance_bias is not None and not distance_bias.is_contiguous():
        raise ValueError("the rows of a bias by distance must be adjacent")
    chip, (heads, size, latent) = device.chip, cache.shape
    group, values = queries.shape[1] // size // heads, latent or size
    rest = max(16, power_of_two(size - latent)) if latent else 0
    capacity = scratch.capacity("sums", torch.float32) // (values + 1)
    room = scratch.take("sums", torch.float32, capacity * (values + 1))

    def launch(following: Operand | None, decodes: bool) -> Work:
        operation = "decode_attention" if decodes else "mla_prefill" if latent else "prefill_attention"
        value_bytes = 4 if cache.dtype == "fp32" else 2
        # Without tensor cores, masks are a small part of prefill. Large heads in 8 bits lack registers for two loops.
        is_8_bit = cache.dtype not in ("bf16", "fp16", "fp32")
        gains = decodes or (has_tensor_cores(chip, value_bytes) and not (is_8_bit and values > 128))
        by_page = gains and device.choice.uses(operation, "triton_by_page")
        tile = attention_tile(chip, value_bytes, values, rest, group if decodes else None, by_page=by_page)
        max_splits = min(_MAX_SPLITS, _MERGED_VALUES // tile.depth) if decodes else _FEW_SPLITS
        programs = min(chip.processors * tile.programs, capacity // tile.vectors)
        shared: dict[str, Any] = span_arguments(cache) | {
            "short_rows": 1,
            "out": out, "lse": lse, "operand": following and following.buffer, "sinks": sinks, "ranges": cache.ranges,
            "parts": room, "part_lse": room[capacity * values :], "window": min(window or 2**30, 2**30),
            "last_visible": None if decodes else last_visible,  # a span's only row is its last
            "out_row": out.stride(0), "lse_row": lse.stride(0),
            "GROUP": group, "VALUES": values, "MERGE": merge, "STORES": not (following and following.suffices),
            "DECODES": decodes, "CAUSAL": causal, "QUERIES": tile.vectors, "KEYS": tile.outputs,
            "MIN_KEYS": _MIN_SPLIT_KEYS[decodes] if by_page else 0, "DEPTH": tile.depth,
        }  # fmt: skip
        attention = Kernel(
            device, attend_tiles, warps=tile.warps, stages=tile.stages, **shared | cache_arguments(cache),
            queries=queries, queries_row=queries.stride(0), scale=float(scale), cap=float(cap) if cap else None,
            REST=rest, NATIVE_FP8=cache.dtype == "fp8_e4m3" and chip.architecture >= NATIVE_FP8_ARCHITECTURE,
            BY_PAGE=by_page, distance_bias=distance_bias,
            DISTANCES=0 if distance_bias is None else distance_bias.shape[1],
        )  # fmt: skip
        mergings = []  # a kernel that has room for many splits is slow on few
        for splits in sorted({_FEW_SPLITS, max_splits}):
            some = min(tile.vectors, max(1, _MERGED_VALUES // 4 // (splits * tile.depth)))
            warps = 8 if some * splits * tile.depth > _MERGED_VALUES // 2 else 4
            kernel = Kernel(device, merge_splits, warps=warps, **shared, max_splits=2, SPLITS=splits, SOME=some)
            mergings.append((splits, some, kernel))

        def run(step: StepSize) -> None:
            # Drafts have few queries and many keys, as decoding has, so its tiles and splits suit them.
            short_rows = step.rows if step.is_any_split and last_visible is None else 1
            if tiles := heads * _max_tiles(step, group, tile.vectors, decodes, short_rows):
                splits = max(1, min(max_splits, programs // tiles))
                attention.start((tiles, splits, 1), short_rows)
                if splits > 1:
                    _, some, merging = next(each for each in mergings if splits <= each[0])
                    queries_in_tile = min(tile.vectors, group * (short_rows if decodes else step.longest_span))
                    merging.start((tiles, ceil_div(queries_in_tile, some), 1), short_rows, splits)

        return run

    return Operation(lambda _, following: [launch(following, False), launch(following, True)], gives=out)


def _max_tiles(step: StepSize, group: int, tile_queries: int, decodes: bool, short_rows: int) -> int:
    """For each key head, in the spans of up to `short_rows`, or in the longer ones."""
    if step.is_any_split and decodes:
        return step.rows * ceil_div(group, tile_queries)
    if step.is_any_split:
        return (step.rows * group + step.rows // 2 * (tile_queries - 1)) // tile_queries if short_rows == 1 else 0
    prefills = step.longest_span > 1
    if decodes:
        return (step.sequences - prefills) * ceil_div(group, tile_queries)
    long_spans = min(step.sequences, step.rows - step.sequences - step.longest_span + 2) if prefills else 0
    return ((step.rows - step.sequences + long_spans) * group + long_spans * (tile_queries - 1)) // tile_queries
