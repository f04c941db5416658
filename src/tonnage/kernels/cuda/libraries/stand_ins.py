"""The libraries for Triton's interpreter: plain torch, behind the checks that each library's own source makes.

A stand-in also refuses what the library would take and then handle badly, such as by a hidden copy.
"""

from collections.abc import Sequence

import torch

from tonnage.kernels.cuda.libraries.calls import HummingKernels, HummingLayer, PaddedRoutes, Tensors
from tonnage.kernels.torch_weights import TORCH_TYPES
from tonnage.spec.weights.formats import E2M1

_HALVES = (torch.bfloat16, torch.float16)
_SCALE_TYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
_Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def humming_layout(layer: HummingLayer, *, transformed: bool) -> _Layout:
    """The shape and type of each tensor, as Humming's schema wants them, or else as its launcher does."""
    floats, padded = TORCH_TYPES[layer.dtype], layer.outputs + layer.padding
    bits, groups = 8 if layer.number in ("int8", "fp8") else 4, layer.inputs // (layer.group or layer.inputs)
    words, by_group = (layer.outputs, layer.inputs * bits // 32), (groups, padded) if transformed else (padded, groups)
    if transformed and not layer.fp8_activations:
        words = (layer.inputs // 16, layer.outputs * bits // 2)
    layout: _Layout = {
        "weight": (words, torch.int32),
        "weight_scale": (by_group, _SCALE_TYPES.get(layer.number, floats)),
    }
    layout |= {"zero_point": (by_group, floats)} if layer.zero_points else {}
    layout |= {"weight_scale_2": ((padded,), floats)} if layer.number == "nvfp4" else {}
    layout |= {"bias": ((padded,), floats)} if layer.bias else {}
    experts = (layer.experts,) if layer.experts else ()
    return {name: ((*experts, *shape), dtype) for name, (shape, dtype) in layout.items()}


def _require_dense(tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    assert (tuple(tensor.shape), tensor.dtype) == (tuple(shape), dtype), (tensor.shape, tensor.dtype, shape, dtype)
    assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def _require_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, max_size: int) -> None:
    """Both attention libraries read 16 bytes at a time."""
    assert q.dtype in _HALVES and q.dtype == k.dtype == v.dtype
    assert k.shape == v.shape and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] % 8 == 0 and q.shape[2] <= max_size
    assert len(q) > 1 and len(k) > 1, "one query takes another path, with another layout of the log-sum-exp"
    for each in (q, k, v):
        assert each.stride(2) == 1 and each.stride(0) % 8 == each.stride(1) % 8 == each.data_ptr() % 16 == 0


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, hidden: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
    lse = scores.logsumexp(2)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2), v).to(q.dtype).contiguous()
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)  # FlashAttention's mark for a row that sees no key


def _dequantized(layer: HummingLayer, tensors: Tensors) -> torch.Tensor:
    """One expert, from the stand-in's layout."""
    codes = tensors["weight"].reshape(-1, layer.outputs).T.contiguous().view(torch.uint8)
    if layer.number == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    elif layer.number == "int8":
        values = codes.float()
    else:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        values = nibbles.float() if layer.number == "int4" else torch.tensor(E2M1)[nibbles.long()]

    def by_column(name: str) -> torch.Tensor:
        return tensors[name].float().T[: layer.outputs].repeat_interleave(layer.group or layer.inputs, 1)

    if layer.number in ("int4", "int8"):
        values -= by_column("zero_point") if layer.zero_points else 8 if layer.number == "int4" else 128
    values *= by_column("weight_scale")
    return values * tensors["weight_scale_2"][: layer.outputs, None] if layer.number == "nvfp4" else values


class StandInLibraries:
    """The `Libraries` on a CPU."""

    def humming_transform(self, layer: HummingLayer, tensors: Tensors) -> Tensors:
        """Its layout is the transpose. Like Humming, it returns the codes in the place where it got them."""
        layout, results = humming_layout(layer, transformed=False), {}
        assert {name: (each.shape, each.dtype) for name, each in tensors.items()} == layout
        assert tensors["weight"].is_contiguous()
        for name, (shape, _) in humming_layout(layer, transformed=True).items():
            turned = tensors[name] if name in ("bias", "weight_scale_2") else tensors[name].transpose(-1, -2)
            results[name] = turned.clone(memory_format=torch.contiguous_format).view(shape)
        results["weight"] = tensors["weight"].view(results["weight"].shape).copy_(results["weight"])
        return results

    def humming_compile(self, layer: HummingLayer, limits: Sequence[int]) -> HummingKernels:
        assert layer.dtype in ("bf16", "fp16") and list(limits) == sorted(set(limits))
        assert (layer.outputs + layer.padding) % 128 == 0, "Hopper's kernels have no narrower tile"
        assert layer.outputs % 64 == 0 and layer.inputs % (64 if layer.fp8_activations else 32) == 0
        assert not layer.group or (layer.group.bit_count() == 1 and layer.group >= 16)
        assert layer.inputs % (layer.group or 1) == 0
        assert not layer.fp8_activations or (layer.number == "fp8" and layer.group in (0, 128))
        assert not layer.zero_points or layer.number in ("int4", "int8")
        return HummingKernels(layer, limits, [8, 16, 48, 64, 128, 176][: len(limits)], None)

    def humming_gemm(
        self,
        kernels: HummingKernels,
        out: torch.Tensor,
        x: torch.Tensor,
        x_scales: torch.Tensor | None,
        weights: Tensors,
        routes: PaddedRoutes | None,
    ) -> None:
        layer, top_k = kernels.layer, len(out) // len(x)
        layout, floats = humming_layout(layer, transformed=True), TORCH_TYPES[layer.dtype]
        assert weights.keys() == layout.keys() and (routes is not None) == bool(layer.experts)
        assert (x_scales is not None) == layer.fp8_activations
        for name, each in weights.items():
            _require_dense(each, *layout[name])
        _require_dense(x, (len(x), layer.inputs), torch.float8_e4m3fn if layer.fp8_activations else floats)
        _require_dense(out, (len(x) * (top_k if routes else 1), layer.outputs), floats)
        vectors = x.float()
        if x_scales is not None:
            width = layer.group or layer.inputs
            _require_dense(x_scales, (len(x), layer.inputs // width), torch.float32)
            vectors *= x_scales.repeat_interleave(width, 1)

        def product(numbers: torch.Tensor, tensors: Tensors) -> None:
            sums = vectors[numbers // top_k] @ _dequantized(layer, tensors).T
            out[numbers] = (sums + tensors["bias"][: layer.outputs] if layer.bias else sums).to(floats)

        if routes is None:
            product(torch.arange(len(x)), weights)
            return
        assert all(each.dtype == torch.int32 and each.is_contiguous() for each in routes)
        tiles = routes.sorted_ids[: int(routes.num_tokens_padded)].view(-1, kernels.tile_for(len(out))).long()
        owners = routes.expert_ids[: len(tiles)]
        assert tiles.numel() == int(routes.num_tokens_padded) and (tiles >= 0).all() and (owners >= 0).all()
        for expert in owners.unique().tolist():
            numbers = tiles[owners == expert]
            product(numbers[numbers < len(out)], {name: each[expert] for name, each in weights.items()})

    def flash_attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bounds: tuple[torch.Tensor, torch.Tensor],
        scale: float,
        causal: bool,
        window: int | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _require_heads(q, k, v, 256)
        assert all(each.dtype == torch.int32 and each.is_contiguous() for each in bounds)
        assert [each.tolist() for each in bounds] == [[0, len(q)], [0, len(k)]] and (causal or not window)
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        return _attention(q, k, v, scale, (age < 0) | (age >= (window or len(k))) if causal else None)

    def cudnn_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _require_heads(q, k, v, 128)
        return _attention(q, k, v, scale, None)

    def multiply_heads(self, out: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> None:
        assert out.dtype == x.dtype == weights.dtype and out.shape == (len(weights), len(x), weights.shape[2])
        assert out.stride(2) == x.stride(1) == 1 and 1 in weights.stride()[1:], "torch would copy it"
        out.copy_(x.float() @ weights.float())

    def chunked_delta_rule(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        log_decays: torch.Tensor,
        betas: torch.Tensor,
        state: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (rows, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
        assert heads % key_heads == 0 and key_dim <= 256 and k.dtype in _HALVES
        for each, shape in ((q, k.shape), (k, k.shape), (v, (rows, heads, value_dim))):
            _require_dense(each, shape, k.dtype)
        for each, sizes in ((log_decays, (rows, heads)), (betas, (rows, heads)), (state, (heads, value_dim, key_dim))):
            _require_dense(each, sizes, torch.float32)
        q, k = (each.float().repeat_interleave(heads // key_heads, 1)[..., None] for each in (q, k))
        out = torch.empty_like(v)
        for row in range(rows):
            state = state * log_decays[row].exp()[:, None, None]
            state += betas[row, :, None, None] * (v[row, ..., None] - state @ k[row]) * k[row].transpose(1, 2)
            out[row] = (state @ q[row])[..., 0] * key_dim**-0.5
        return out, state
