"""How the reference keeps weights and pages: row by row, and token by token."""

import torch

from tonnage.kernels.interface import PackedMatrix, PagedCache
from tonnage.planner.cache import PAGE_TOKENS

TORCH_TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}


def weights_of(matrix: PackedMatrix) -> torch.Tensor:
    rows, columns = matrix.spec.rows, matrix.spec.columns
    values: torch.Tensor = matrix.data.view(TORCH_TYPES[matrix.dtype])
    return values[: rows * columns].reshape(rows, columns)


def write_token(cache: PagedCache, slot: int, token: int, pair: torch.Tensor) -> None:
    """`pair` is [key or value, head, head_dim]."""
    values, scales = _page(cache, slot)
    if cache.dtype == "int8":
        scales[token] = pair.abs().amax(-1, keepdim=True) / 127
        values[token] = (pair / scales[token]).nan_to_num().round()
    else:
        largest = torch.finfo(values.dtype).max
        values[token] = pair.clamp(-largest, largest)


def read_page(cache: PagedCache, slot: int) -> torch.Tensor:
    """[token, key or value, head, head_dim], in fp32."""
    values, scales = _page(cache, slot)
    return values.float() * scales if cache.dtype == "int8" else values.float()


def _page(cache: PagedCache, slot: int) -> tuple[torch.Tensor, torch.Tensor]:
    page, vectors = cache.pages[slot], PAGE_TOKENS * 2 * cache.heads
    values = page.view(TORCH_TYPES[cache.dtype])[: vectors * cache.head_dim]
    scales = page[-4 * vectors :].view(torch.float32)  # used in int8 only
    return values.view(PAGE_TOKENS, 2, cache.heads, -1), scales.view(PAGE_TOKENS, 2, cache.heads, 1)
