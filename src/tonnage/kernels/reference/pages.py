"""The reference back end's layout of KV pages: token by token."""

import math

import torch

from tonnage.kernels.interface import PagedCache
from tonnage.kernels.torch_weights import TORCH_TYPES
from tonnage.spec.kv_layout import PAGE_TOKENS


def write_token(cache: PagedCache, slot: int, token: int, pair: torch.Tensor) -> None:
    """`pair` is [key or value, head, head_dim]. A latent cache has only keys."""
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
    page, shape = cache.pages[slot], (PAGE_TOKENS, 1 if cache.shape.latent else 2, cache.shape.heads)
    vectors = math.prod(shape)
    values = page.view(TORCH_TYPES[cache.dtype])[: vectors * cache.shape.size]
    scales = page[-4 * vectors :].view(torch.float32)  # used in int8 only
    return values.view(*shape, -1), scales.view(*shape, 1)
