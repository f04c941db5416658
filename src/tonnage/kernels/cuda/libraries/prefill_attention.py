"""Attention for long spans, by torch's FlashAttention-2 and cuDNN. Our kernel takes a step's other spans.

Their keys are gathered from the pages, a slab at a time, and each slab's result is merged by its log-sum-exp. The last
slab holds the span's own keys, and is the only causal one. The others all have one size, as cuDNN needs.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.attention.pages import PAGE
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.elementwise import TILE_VALUES
from tonnage.kernels.cuda.launch import Kernel, Operand, Operation, Scratch, Work, power_of_two
from tonnage.kernels.cuda.libraries import sizes
from tonnage.kernels.cuda.libraries.workspace import SharedSpans, Workspace, may_prefill
from tonnage.kernels.interface import Expansion, PagedCache, StepSize
from tonnage.kernels.spans import LONG_SPAN_ROWS, Span
from tonnage.kernels.torch_weights import TORCH_TYPES, float_view
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.weights.layout import BLOCK

# A span costs the host about five launches for each slab. Below this many scores, our one launch is done sooner.
_MIN_SCORES = 1 << 19
_QUERIES_PER_PROCESSOR = 64  # FlashAttention does not split the keys, so fewer would leave half the chip idle
_MIN_EXPANDED_ROWS = 256  # expanding a key takes as long as it saves in 186 rows, at DeepSeek's sizes
_SLAB_KEYS = 4096  # merging a slab then takes about 7% of the time of its attention
_CUDNN_MAX_HEAD_DIM = 128


@triton.jit(do_not_specialize=["span", "first", "count", "rows"])
def _gather_keys(
    span, first, count, rows, slab, query_bounds, key_bounds, pages, ranges, slots, page_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """slab[key, head] = that head of position first + key. Here the values count as heads that follow the keys."""
    key, head = tl.program_id(0) * KEYS + tl.arange(0, KEYS), tl.program_id(1)
    at, columns = first + key, tl.arange(0, COLUMNS)[None, :]
    table = slots + (tl.load(ranges + 3 * span) - tl.load(ranges + 3 * span + 1))
    slot = tl.load(table + at // PAGE, key < count, 0).to(tl.int64)
    inside = (key < count)[:, None] & (columns < SIZE)
    x = tl.load(pages + (slot * page_stride + (head * PAGE + at % PAGE) * STORED)[:, None] + columns, inside)
    tl.store(slab + ((key.to(tl.int64) * HEADS + head) * SIZE)[:, None] + columns, x, inside)
    if tl.program_id(0) + head == 0:
        end = tl.arange(0, 2)
        tl.store(query_bounds + end, end * rows)
        tl.store(key_bounds + end, end * count)


@triton.jit(do_not_specialize=["part_rows", "first_row", "rows", "first_head", "heads", "merges"])
def _merge_slab(
    part, part_lse, part_rows, first_row, rows, first_head, heads, merges, out, lse, operand, sinks,
    out_row, out_head, lse_row, ALL_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr,
    VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Every row sees a key of every slab, so no log-sum-exp is infinite."""
    vector, columns = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS), tl.arange(0, COLUMNS)[None, :]
    live = vector < rows * heads
    inside = live[:, None] & (columns < VALUES)
    row, head = (first_row + vector // heads).to(tl.int64), first_head + vector % heads
    result = tl.load(part + vector.to(tl.int64)[:, None] * SIZE + columns, inside, 0.0).to(tl.float32)
    new = tl.load(part_lse + vector % heads * part_rows + vector // heads, live, 0.0)
    target, lse_target = out + (row * out_row + head * out_head)[:, None] + columns, lse + row * lse_row + head
    old = tl.load(lse_target, live & (merges != 0), -1e30)
    if sinks is not None:
        old = tl.where(merges != 0, old, tl.load(sinks + head, live, 0.0))
    most = tl.maximum(old, new)
    old_share, new_share = tl.exp(old - most), tl.exp(new - most)
    total = old_share + new_share
    result = result * new_share[:, None] + tl.load(target, inside & (merges != 0), 0.0) * old_share[:, None]
    result /= total[:, None]
    tl.debug_barrier()  # many threads read a log-sum, and one writes it
    tl.store(target, result, inside)
    tl.store(lse_target, most + tl.log(total), live)
    if operand is not None:
        places = ((row * ALL_HEADS + head) * VALUES)[:, None] + columns
        tl.store(operand + places, result.to(operand.dtype.element_ty), inside)


class AttentionCall(NamedTuple):
    """A causal call of `Program.attend` with no cap, on pages of 16-bit floats."""

    out: torch.Tensor
    lse: torch.Tensor
    queries: torch.Tensor
    cache: PagedCache
    scale: float
    window: int | None
    sinks: torch.Tensor | None
    expansion: Expansion | None


def flash_prefill(device: Device, scratch: Scratch, call: AttentionCall) -> "FlashPrefill | None":
    """None leaves every span to our kernel."""
    (_, size, latent), expansion = call.cache.shape, call.expansion
    if call.cache.dtype not in ("bf16", "fp16") or len(call.out) < LONG_SPAN_ROWS:
        return None
    if not latent:
        suits = sizes.flash_takes(size) and may_prefill(device, scratch, "prefill_attention", "flash")
        return FlashPrefill(device, scratch, call) if suits else None
    if not expansion or expansion.keys.dtype != call.cache.dtype:
        return None
    size = expansion.queries.shape[2]
    suits = sizes.flash_takes(size) and expansion.values.spec.outputs <= min(size, latent)
    suits = suits and may_prefill(device, scratch, "mla_prefill", "flash")
    return ExpandedPrefill(device, scratch, call) if suits else None


class FlashPrefill:
    """One layer's attention for long spans."""

    def __init__(self, device: Device, scratch: Scratch, call: AttentionCall) -> None:
        self._device, self._call, self._dtype = device, call, TORCH_TYPES[call.cache.dtype]
        self._heads, room = call.queries.shape[1] // call.cache.shape.size, Workspace(scratch)
        self._bounds = room.take(torch.int32, 2), room.take(torch.int32, 2)
        self._queries, self._slab = self._take_arrays(room)
        self._slab_keys = min(_SLAB_KEYS, len(self._slab) - len(call.out)) // BLOCK * BLOCK
        self._gather = self._gathering()
        self.spans = SharedSpans(scratch, call.cache.spans, self._takes)
        self._cudnn_suits = not call.expansion and self._slab_keys > 0 and call.cache.shape.size <= _CUDNN_MAX_HEAD_DIM
        # No request should wait for cuDNN to load. The self-test must grant it only where it checks the result.
        if self._cudnn_suits and not device.choice.probing and device.choice.uses("prefill_attention", "cudnn"):
            k, v = self._slab[: self._slab_keys].chunk(2, 1)
            device.cudnn_attention(self._queries, k, v, call.scale)

    def beside(self, ours: Callable[[PagedCache], Operation]) -> Operation:
        """`ours` records our kernel on a cache."""
        whole, rest = ours(self._call.cache), ours(replace(self._call.cache, spans=self.spans.short))

        def bind(written: bool, following: Operand | None) -> list[Work]:
            merge = self._merging(following)
            works = whole.bind(written, following), rest.bind(written, following)
            return [self.spans.work(*works, lambda index, span: self._attend(merge, index, span))]

        return replace(whole, bind=bind)

    def _take_arrays(self, room: Workspace) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries in 16 bits, and the slab."""
        kv_heads, size, _ = self._call.cache.shape
        queries = room.take(self._dtype, len(self._call.out), self._heads, size)
        return queries, room.take(self._dtype, room.free_bytes // (4 * kv_heads * size), 2 * kv_heads, size)

    def _takes(self, span: Span) -> bool:
        """A window that hides a key is applied within one slab."""
        window, (_, rows, start) = self._call.window, span
        keys = min(start, window - 1) + rows if window else start + rows
        fits = keys <= len(self._slab) if window and window < start + rows else self._slab_keys > 0
        return fits and (self._device.choice.probing or (rows >= self._min_rows() and rows * keys >= _MIN_SCORES))

    def _min_rows(self) -> int:
        return _QUERIES_PER_PROCESSOR * self._device.chip.processors // self._heads

    def _slabs(self, index: int, span: Span) -> Iterator[tuple[torch.Tensor, bool]]:
        """Gathers each slab, and says whether it is the last."""
        window, (_, rows, start) = self._call.window, span
        if window and window < start + rows:
            firsts = [max(0, start - window + 1)]
        else:
            firsts = list(range(0, start + 1, self._slab_keys))
        for first in firsts:
            count = start + rows - first if first == firsts[-1] else self._slab_keys
            grid = (ceil_div(count, PAGE_TOKENS), self._slab.shape[1], 1)
            self._gather.start(grid, index, first, count, rows)
            yield self._slab[:count], first == firsts[-1]

    def _attend(self, merge: Callable[..., None], index: int, span: Span) -> None:
        device, call, (first_row, rows, start) = self._device, self._call, span
        q, scale = self._queries[:rows], call.scale
        q.copy_(call.queries[first_row : first_row + rows].unflatten(1, (self._heads, -1)))
        window = call.window if call.window and call.window < start + rows else None
        # cuDNN gets all the rows of the buffer, so that it sees one shape. It is about 1.6 times as fast.
        cudnn_suits = self._cudnn_suits and (device.choice.probing or 4 * rows >= 3 * len(self._queries))
        for number, (slab, is_last) in enumerate(self._slabs(index, span)):
            k, v = slab.chunk(2, 1)
            if not is_last and cudnn_suits and device.choice.uses("prefill_attention", "cudnn"):
                merge(*device.cudnn_attention(self._queries, k, v, scale), span, 0, number)
            else:
                merge(*device.flash_attention(q, k, v, self._bounds, scale, is_last, window), span, 0, number)

    def _gathering(self) -> Kernel:
        cache, (_, heads, size) = self._call.cache, self._slab.shape
        pages, columns = cache.pages.view(self._dtype), power_of_two(size)
        return Kernel(
            self._device, _gather_keys, warps=8, span=0, first=0, count=0, rows=0, slab=self._slab, pages=pages,
            query_bounds=self._bounds[0], key_bounds=self._bounds[1], ranges=cache.ranges, slots=cache.slots,
            page_stride=pages.stride(0), HEADS=heads, SIZE=size, STORED=ceil_div(size, BLOCK) * BLOCK,
            KEYS=PAGE_TOKENS, COLUMNS=columns,
        )  # fmt: skip

    def _merging(self, following: Operand | None) -> Callable[..., None]:
        call, size = self._call, self._queries.shape[2]
        values = call.expansion.values.spec.outputs if call.expansion else size
        vectors = max(1, TILE_VALUES // power_of_two(values))
        kernel = Kernel(
            self._device, _merge_slab, warps=8, part=self._queries, part_lse=self._bounds[0].view(torch.float32),
            part_rows=0, first_row=0, rows=0, first_head=0, heads=0, merges=0, out=call.out, lse=call.lse,
            operand=following and following.buffer, sinks=call.sinks, out_row=call.out.stride(0),
            out_head=call.out.shape[1] // self._heads, lse_row=call.lse.stride(0), ALL_HEADS=self._heads, SIZE=size,
            VALUES=values, VECTORS=vectors, COLUMNS=power_of_two(values),
        )  # fmt: skip

        def merge(part: torch.Tensor, lse: torch.Tensor, span: Span, first_head: int, number: int) -> None:
            (first_row, rows, _), (part_rows, heads, _) = span, part.shape
            grid = (ceil_div(rows * heads, vectors), 1, 1)
            kernel.start(grid, part, lse, part_rows, first_row, rows, first_head, heads, number)

        return merge


class ExpandedPrefill(FlashPrefill):
    """MLA for long spans: each slab of latents is expanded into keys and values, for some heads at a time.

    A head's result then has the size of a value. It waits at the start of that head's room for a latent in `out`.
    """

    def after(self, expanding: Operation, out: torch.Tensor, latents: torch.Tensor) -> Operation:
        """`expanding` is the GEMM from `latents` to `out`. The rows of long spans are then replaced."""

        def bind(written: bool, following: Operand | None) -> list[Work]:
            def replace_rows(size: StepSize) -> None:
                for _, (first_row, rows, _) in self.spans.taken(size):
                    some = slice(first_row, first_row + rows)
                    for target in (out, following.buffer.view(out.shape)) if following else (out,):
                        target[some] = latents[some, :, : out.shape[2]]

            return [*expanding.bind(written, following), replace_rows]

        return replace(expanding, bind=bind, gives_norms=False)

    def _take_arrays(self, room: Workspace) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._call.expansion
        heads, size = min(self._heads, sizes.EXPANDED_HEADS), self._call.expansion.queries.shape[2]
        queries, stored = room.take(self._dtype, len(self._call.out), heads, size), self._call.cache.shape.size
        keys = (room.free_bytes - sizes.ALIGN_BYTES) // (2 * (stored + 2 * heads * size))
        self._expanded = room.take(self._dtype, 2, heads, keys, size)
        return queries, room.take(self._dtype, keys, 1, stored)

    def _min_rows(self) -> int:
        return _MIN_EXPANDED_ROWS

    def _attend(self, merge: Callable[..., None], index: int, span: Span) -> None:
        """The values are padded to the size of the keys with whatever is there, and those results are not read."""
        device, call, (first_row, rows, _) = self._device, self._call, span
        assert call.expansion
        to_keys, to_values = float_view(call.expansion.keys), float_view(call.expansion.values).transpose(1, 2)
        (_, rank, nope_dim), own = to_keys.shape, slice(first_row, first_row + rows)
        rotated = call.queries[own].unflatten(1, (self._heads, -1))[..., rank:]
        for number, (slab, is_last) in enumerate(self._slabs(index, span)):
            self._expanded[0, :, : len(slab), nope_dim:] = slab[:, 0, rank:]
            for first in range(0, self._heads, sizes.EXPANDED_HEADS):
                count = min(sizes.EXPANDED_HEADS, self._heads - first)
                heads, (k, v) = slice(first, first + count), self._expanded[:, :count, : len(slab)]
                q = self._queries.view(-1, self._queries.shape[2])[: rows * count].view(rows, count, -1)
                q[..., :nope_dim], q[..., nope_dim:] = call.expansion.queries[own, heads, :nope_dim], rotated[:, heads]
                device.multiply_heads(k[..., :nope_dim], slab[:, 0, :rank], to_keys[heads])
                device.multiply_heads(v[..., : to_values.shape[2]], slab[:, 0, :rank], to_values[heads])
                k, v = k.transpose(0, 1), v.transpose(0, 1)
                merge(*device.flash_attention(q, k, v, self._bounds, call.scale, is_last, None), span, first, number)
