"""The weight layout of the torch back ends: row by row; if quantized, the codes, the scales, then the zeros."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.options import FloatType
from tonnage.core.sizes import ceil_div, round_up
from tonnage.kernels.interface import AWQ_PLACES, AwqCodes, Codes, HostBytes, PackedMatrix
from tonnage.spec.weight_layout import BLOCK, group_columns
from tonnage.spec.weights import Quantized

TORCH_TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}

SCALE_GAIN = 256  # scales are stored times this, which makes every scale from 2e-7 up a normal fp16
_FITTING_ROUNDS = 4


class QuantizedViews(NamedTuple):
    """The codes, scales and zero points of a quantized matrix, as views of its buffer."""

    format: Quantized
    group: int
    codes: torch.Tensor  # [expert, row, byte]; of two 4-bit codes, the first is the low one
    scales: torch.Tensor  # [expert, row, group], fp16, times SCALE_GAIN
    zeros: torch.Tensor | None


def float_view(matrix: PackedMatrix) -> torch.Tensor:
    """[expert, output, input]"""
    rows, columns = matrix.spec.outputs, matrix.spec.inputs
    values: torch.Tensor = matrix.data.view(TORCH_TYPES[matrix.dtype])
    return values[:, : rows * columns].view(-1, rows, columns)


def quantized_views(matrix: PackedMatrix) -> QuantizedViews:
    spec, quantized = matrix.spec, matrix.spec.quantized
    assert quantized
    rows, group = spec.outputs, group_columns(spec)
    code_bytes = rows * round_up(spec.inputs, BLOCK) * quantized.bits // 8
    headers = rows * ceil_div(spec.inputs, group)
    halves = matrix.data[:, code_bytes:].view(torch.float16)
    codes, scales = (part.unflatten(1, (rows, -1)) for part in (matrix.data[:, :code_bytes], halves[:, :headers]))
    zeros = halves[:, headers : 2 * headers].unflatten(1, (rows, -1)) if quantized.zero_points else None
    return QuantizedViews(quantized, group, codes, scales, zeros)


def weights_of(matrix: PackedMatrix, expert: int = 0) -> torch.Tensor:
    """[output, input] in fp32, with the columns in the checkpoint's order."""
    if not matrix.spec.quantized:
        return float_view(matrix)[expert].float()
    quantized, group, codes, scales, zeros = quantized_views(matrix)
    groups = torch.arange(matrix.spec.inputs, device=codes.device) // group
    if quantized.number == "fp8":
        values = codes[expert].view(torch.float8_e4m3fn).float()[:, : len(groups)]
    else:
        zero = 2 ** (quantized.bits - 1) if zeros is None else zeros[expert][:, groups]
        values = _unpacked(codes[expert], quantized.bits)[:, : len(groups)].float() - zero
    values = values * scales[expert].float()[:, groups] / SCALE_GAIN
    return values if matrix.order is None else values[:, matrix.order[expert].argsort()]


class TorchPacker:
    """The part of a back end that fills matrices."""

    def on_device(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.array(values))

    def pack(self, matrix: PackedMatrix, first_row: int, rows: HostBytes, dtype: FloatType) -> None:
        values = self.on_device(rows).view(TORCH_TYPES[dtype]).view(-1, matrix.spec.inputs)
        place = (0, slice(first_row, first_row + len(values)))
        if not matrix.spec.quantized:
            float_view(matrix)[place] = values
            return
        quantized, group, codes, scales, zeros = quantized_views(matrix)
        whole = values.shape[1] // group * group
        parts = (
            (values[:, :whole].reshape(len(values), -1, group), values[:, None, whole:])
            if whole
            else (values[:, None],)
        )
        fitted = [_quantize(part.float(), quantized) for part in parts if part.numel()]
        new_codes, new_scales, new_zeros = (
            torch.cat([t.flatten(1) for t in ts], 1) for ts in zip(*fitted, strict=True)
        )
        padded = torch.nn.functional.pad(new_codes, (0, -new_codes.shape[1] % BLOCK))
        codes[place], scales[place] = _packed(padded, quantized.bits), new_scales * SCALE_GAIN
        if zeros is not None:
            zeros[place] = new_zeros

    def pack_codes(self, matrix: PackedMatrix, first_row: int, first_word: int, words: Codes) -> None:
        codes = quantized_views(matrix).codes
        if isinstance(words, AwqCodes):
            stored = _unpacked(self.on_device(words.octets.view(np.uint8)), 4).view(len(words.octets), -1, 8)
            by_row = torch.stack([stored[..., place] for place in AWQ_PLACES], -1).flatten(1).T
            _put(codes, first_row, 4 * first_word, _packed(by_row[words.skipped :][: words.rows], 4))
        else:
            _put(codes.view(torch.int32), first_row, first_word, self.on_device(words.view(np.int32)))

    def pack_scales(
        self,
        matrix: PackedMatrix,
        first_row: int,
        first_group: int,
        scales: NDArray[np.float32],
        zeros: NDArray[np.float32] | None,
    ) -> None:
        views = quantized_views(matrix)
        _put(views.scales, first_row, first_group, self.on_device(scales * np.float32(SCALE_GAIN)))
        if views.zeros is not None and zeros is not None:
            _put(views.zeros, first_row, first_group, self.on_device(zeros))

    def sort_columns(self, matrix: PackedMatrix) -> None:
        quantized, _, codes, _, _ = quantized_views(matrix)
        assert matrix.order is not None
        for rows in torch.split(codes[0], BLOCK * BLOCK):
            values = _unpacked(rows, quantized.bits).clone()
            values[:, : matrix.spec.inputs] = values[:, matrix.order[0]]
            rows[:] = _packed(values, quantized.bits)


def _put(target: torch.Tensor, row: int, column: int, values: torch.Tensor) -> None:
    target[0, row : row + values.shape[0], column : column + values.shape[1]] = values


def _unpacked(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2) if bits == 4 else codes


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes


def _quantize(values: torch.Tensor, quantized: Quantized) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and zeros for [row, group, value]. csrc/quantize.cpp explains the method."""
    middle, top = 2 ** (quantized.bits - 1), 2**quantized.bits - 1

    def nearest(scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        return (torch.where(scale != 0, values / scale, 0) + zero).clamp(0, top).round()

    def mean(x: torch.Tensor) -> torch.Tensor:
        return x.mean(-1, keepdim=True)

    low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
    scale, zero = torch.where(high > -low, high, low) / -middle, torch.full_like(low, middle)
    if quantized.zero_points:
        scale = (high - low) / top
        zero = torch.where(scale > 0, -low / scale, 0)
        for _ in range(_FITTING_ROUNDS):
            codes = nearest(scale, zero)
            slope = mean((codes - mean(codes)) * values) / mean((codes - mean(codes)) ** 2)
            sound = slope.isfinite() & (slope > 0)
            scale, zero = torch.where(sound, slope, scale), torch.where(sound, mean(codes - values / slope), zero)
    scale, zero = (scale * SCALE_GAIN).half().float() / SCALE_GAIN, zero.half().float()
    return nearest(scale, zero).to(torch.uint8), scale, zero
