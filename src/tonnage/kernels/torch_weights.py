"""The weight layout of the torch back ends: row by row; if quantized, one plane of the format after another."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.options import FloatType
from tonnage.core.sizes import round_up
from tonnage.kernels.interface import HostBytes, PackedMatrix
from tonnage.kernels.weight_tiles import CodesByColumn, WeightTile
from tonnage.spec.weights.formats import CodeFormat, PlaneName
from tonnage.spec.weights.layout import BLOCK, group_columns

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


def float_view(matrix: PackedMatrix) -> torch.Tensor:
    """[expert, output, input]"""
    rows, columns = matrix.spec.outputs, matrix.spec.inputs
    values: torch.Tensor = matrix.data.view(TORCH_TYPES[matrix.dtype])
    return values[:, : rows * columns].view(-1, rows, columns)


def plane_views(matrix: PackedMatrix) -> dict[PlaneName, torch.Tensor]:
    """Each is [expert, row, item], but the codes come as bytes. Scales in fp16 are times SCALE_GAIN."""
    spec, views, start = matrix.spec, {}, 0
    assert spec.quantized
    for plane in spec.quantized.planes:
        row_bytes = plane.row_bytes(round_up(spec.inputs, BLOCK))
        data = matrix.data[:, start : start + spec.outputs * row_bytes]
        dtype = torch.uint8 if plane.name == "codes" else getattr(torch, plane.dtype)
        views[plane.name] = data.view(dtype).unflatten(1, (spec.outputs, -1))
        start += round_up(spec.outputs, BLOCK) * row_bytes
    return views


def weights_of(matrix: PackedMatrix, expert: int = 0) -> torch.Tensor:
    """[output, input] in fp32, with the columns in the checkpoint's order. It is for tensors on the host."""
    spec = matrix.spec
    if not spec.quantized:
        return float_view(matrix)[expert].float()
    planes = {name: view[expert] for name, view in plane_views(matrix).items()}
    planes = {name: plane.float() if plane.is_floating_point() else plane for name, plane in planes.items()}
    if isinstance(spec.quantized, CodeFormat):
        planes["codes"] = _unpacked(planes["codes"], spec.quantized.bits)[:, : spec.inputs]
        if planes["scales"].is_floating_point():
            planes["scales"] = planes["scales"] / SCALE_GAIN
    groups = np.arange(spec.inputs, dtype=np.int32) // group_columns(spec)
    values = torch.from_numpy(spec.quantized.dequantize({name: t.numpy() for name, t in planes.items()}, groups))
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
        quantized, group, views = matrix.spec.quantized, group_columns(matrix.spec), plane_views(matrix)
        assert isinstance(quantized, CodeFormat), "only a file holds ggml's blocks"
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
        views["codes"][place], views["scales"][place] = _packed(padded, quantized.bits), new_scales * SCALE_GAIN
        if quantized.zero_points:
            views["zeros"][place] = new_zeros

    def pack_tile(self, matrix: PackedMatrix, tile: WeightTile) -> None:
        (plane, row, item, values), target = tile, plane_views(matrix)[tile.plane]
        if isinstance(values, CodesByColumn):
            stored = _unpacked(self.on_device(values.octets.view(np.uint8)), 4).view(len(values.octets), -1, 8)
            by_row = torch.stack([stored[..., place] for place in values.places], -1).flatten(1).T
            _put(target, row, 4 * item, _packed(by_row[values.skipped :][: values.rows], 4))
        elif plane == "codes":
            _put(target.view(torch.int32), row, item, self.on_device(values.view(np.int32)))
        elif plane == "scales" and target.dtype == torch.float16:
            _put(target, row, item, self.on_device(values * np.float32(SCALE_GAIN)))
        else:
            _put(target, row, item, self.on_device(values))

    def repack(self, matrix: PackedMatrix) -> PackedMatrix:
        return matrix

    def sort_columns(self, matrix: PackedMatrix) -> None:
        quantized, codes = matrix.spec.quantized, plane_views(matrix)["codes"]
        assert isinstance(quantized, CodeFormat) and matrix.order is not None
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


def _quantize(values: torch.Tensor, quantized: CodeFormat) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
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
