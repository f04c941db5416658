"""The methods of a `Device` that call a library. Each library is imported on first use."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from tonnage.core.options import FloatType
from tonnage.spec.weights.formats import Number

Tensors = Mapping[str, torch.Tensor]  # by Humming's names: weight, weight_scale, zero_point, weight_scale_2, bias

_CODE_TYPES = {"int4": "uint4", "int8": "uint8", "fp8": "float8e4m3", "mxfp4": "float4e2m1", "nvfp4": "float4e2m1"}
_SCALE_TYPES = {"mxfp4": "float8e8m0", "nvfp4": "float8e4m3"}
_FLOAT_TYPES = {"bf16": "bfloat16", "fp16": "float16"}


class HummingLayer(NamedTuple):
    """A quantized matrix, as Humming specializes its kernels on it."""

    number: Number
    dtype: FloatType  # of the outputs, and of the scales, zeros and biases that are floats
    outputs: int
    inputs: int
    group: int  # columns that share a scale; 0 is a whole row
    zero_points: bool = False
    experts: int = 0  # 0 is a dense matrix
    bias: bool = False
    padding: int = 0  # further rows that all planes but the codes have
    fp8_activations: bool = False  # with an fp32 scale for each `group` of a vector


class HummingKernels(NamedTuple):
    """A layer's compiled kernels, one for each range of vector counts."""

    layer: HummingLayer
    limits: Sequence[int]  # the most vectors of each range; the last range has no end
    tile_vectors: Sequence[int]
    handle: Any

    def tile_for(self, vectors: int) -> int:
        return self.tile_vectors[sum(vectors > limit for limit in self.limits[:-1])]


class PaddedRoutes(NamedTuple):
    """The choices of a grouped GEMM, with each expert's padded to whole tiles by a number that no choice has."""

    sorted_ids: torch.Tensor
    expert_ids: torch.Tensor  # of each tile
    num_tokens_padded: torch.Tensor  # [1]


class Libraries(Protocol):
    """The library calls of a `Device`. What they return is allocated by torch, outside our scratch."""

    def humming_transform(self, layer: HummingLayer, tensors: Tensors) -> Tensors:
        """From row-major planes to Humming's layout, of the same sizes. It may overwrite the codes, and return them."""

    def humming_compile(self, layer: HummingLayer, limits: Sequence[int]) -> HummingKernels:
        """Each kernel is tuned for the most vectors of its range."""

    def humming_gemm(
        self,
        kernels: HummingKernels,
        out: torch.Tensor,
        x: torch.Tensor,
        x_scales: torch.Tensor | None,
        weights: Tensors,
        routes: PaddedRoutes | None,
    ) -> None:
        """out[i] = W x[i // (len(out) // len(x))] + b, for every i or for those that `routes` lists."""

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
        """Attention on [token, head, value], and its log-sum-exp as [head, token].

        `bounds` holds (0, len(q)) and (0, len(k)) as int32. If `causal`, the last query is at the last key's position.
        """

    def cudnn_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `flash_attention`, where every query sees every key. Each new shape takes 50 ms or more."""

    def multiply_heads(self, out: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> None:
        """out[head] = x weights[head], summed in fp32."""

    def chunked_delta_rule(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        log_decays: torch.Tensor,
        betas: torch.Tensor,
        state: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs of one sequence, as [row, head, value], and its next state, as [head, value, key].

        q and k have length 1. See `Program.gated_delta_rule`.
        """


class CudaLibraries:
    """The `Libraries` themselves."""

    place: torch.device

    def humming_transform(self, layer: HummingLayer, tensors: Tensors) -> Tensors:
        from humming.transform import transform_humming_tensors

        config = humming_config(layer)
        result: Tensors = transform_humming_tensors(config, dict(tensors), already_padded=True, allow_inplace=True)
        return result

    def humming_compile(self, layer: HummingLayer, limits: Sequence[int]) -> HummingKernels:
        from humming.kernel.humming import HummingKernel
        from humming.tune import get_heuristics_config

        config, kind = humming_config(layer), "indexed" if layer.experts else "dense"
        tunings = [get_heuristics_config(config, shape_m=limit, gemm_type=kind) for limit in limits]
        ranges = list(zip([0, *limits[:-1]], [*limits[:-1], 1 << 30], tunings, strict=True))
        handle = HummingKernel.prepare_kernels(config.to_str(), {"gemm_type": kind}, ranges), self._humming_locks
        return HummingKernels(layer, limits, [tuning["block_shape"][0] for tuning in tunings], handle)

    def humming_gemm(
        self,
        kernels: HummingKernels,
        out: torch.Tensor,
        x: torch.Tensor,
        x_scales: torch.Tensor | None,
        weights: Tensors,
        routes: PaddedRoutes | None,
    ) -> None:
        from humming.ops import launch_kernel

        configs, locks = kernels.handle
        launch_kernel(
            configs=configs, inputs=x, input_scale=x_scales, outputs=out, locks=locks, top_k=len(out) // len(x),
            valid_shape_m=len(out), **weights, **(routes._asdict() if routes else {}),
        )  # fmt: skip

    @functools.cached_property
    def _humming_locks(self) -> torch.Tensor:
        """About 70 KiB, which is part of the plan's `runtime`, as cuBLAS's workspace is. Kernels leave it zeroed."""
        from humming.ops.launcher import get_stream_k_locks_numel

        return torch.zeros(get_stream_k_locks_numel(), dtype=torch.int32, device=self.place)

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
        """In the form for packed sequences. The other form may split the keys, and allocate for that."""
        reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *bounds, len(q), len(k), 0.0, causal, False, scale=scale, **reach
        )
        return out.contiguous(), lse.view(q.shape[1], len(q))

    def cudnn_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        by_head = (each[None].transpose(1, 2) for each in (q, k, v))
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*by_head, None, True, scale=scale)
        return out[0].transpose(0, 1).contiguous(), lse.view(q.shape[1], len(q))

    def multiply_heads(self, out: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> None:
        torch.bmm(x.expand(len(weights), -1, -1), weights, out=out)

    def chunked_delta_rule(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        log_decays: torch.Tensor,
        betas: torch.Tensor,
        state: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Otherwise it hands the call to other packages that are installed, whose memory is not in the plan.
        os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        batched = (each[None] for each in (q, k, v, log_decays, betas))
        out, final = chunk_gated_delta_rule(
            *batched, initial_state=state[None], output_final_state=True, state_v_first=True
        )
        return out[0], final[0]


@functools.cache
def humming_config(layer: HummingLayer) -> Any:
    """Zeros are floats, as ours are. NVFP4's global scales are by row, as stacked modules each have their own."""
    from humming.config import LayerConfig

    floats = _FLOAT_TYPES[layer.dtype]
    return LayerConfig(
        shape_n=layer.outputs + layer.padding,
        pad_shape_n=layer.padding,
        shape_k=layer.inputs,
        num_experts=layer.experts,
        a_dtype="float8e4m3" if layer.fp8_activations else floats,
        b_dtype=_CODE_TYPES[layer.number],
        c_dtype=floats,
        bs_dtype=_SCALE_TYPES.get(layer.number, floats),
        input_scale_group_size=layer.group if layer.fp8_activations else 0,
        weight_scale_group_size=layer.group,
        weight_scale_2_type="channel" if layer.number == "nvfp4" else None,
        has_zero_point=layer.zero_points,
        is_fp_zero_point=layer.zero_points,
        has_bias=layer.bias,
    )
