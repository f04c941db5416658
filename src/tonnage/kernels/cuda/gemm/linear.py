"""A GEMM in three stages: write the operand, multiply, and run the epilogue. Which kernels do it depends on the rows.

Floats go to cuBLAS. Quantized matrices go to our kernel while reading them takes longer than multiplying; with more
rows they are unpacked, a slab at a time, for cuBLAS. Grouped GEMMs always go to our kernel.
A matrix that was repacked for Humming goes to that, whatever the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.elementwise import by_vector, finish, norm_add
from tonnage.kernels.cuda.gemm.packed import Unpacker, multiply
from tonnage.kernels.cuda.launch import Operand, Operation, Scratch, Work
from tonnage.kernels.cuda.libraries import quantized as humming
from tonnage.kernels.cuda.tiles import PROGRAMS_PER_PROCESSOR, Tile, gemm_tiles, has_tensor_cores
from tonnage.kernels.interface import NormWeight, PackedMatrix, Routes, StepSize, Update
from tonnage.kernels.torch_weights import TORCH_TYPES, float_view
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu

# Unpacking moves about 4.5 bytes for each weight, which takes an H100 as long as multiplying it by 450 rows. Our kernel
# unpacks once for each tile of rows instead, and is taken to run at a third of cuBLAS's speed.
_MAX_FUSED_ROWS = 256
_SPLITS = (8, 4, 2)  # of the inputs, where the outputs alone give too few programs
_MIN_SPLIT_INPUTS = 512
_MAX_SPLIT_GROUPED_OUTPUTS = 256  # the experts give it programs enough, unless it is as thin as an adapter


@dataclass(frozen=True)
class Linear:
    """One recorded call of `Program.linear`, and the choice of kernels for it."""

    device: Device
    scratch: Scratch
    rows: torch.Tensor
    out: torch.Tensor
    x: torch.Tensor
    weight: PackedMatrix
    select: torch.Tensor | None
    routes: Routes | None
    norm: NormWeight | None
    activation: Activation | ClampedSwiglu | None
    cap: float | None
    update: Update

    def operation(self) -> Operation:
        spec = self.weight.spec
        if (self.x.shape[-1], self.out.shape[-1]) != (spec.inputs, spec.outputs // (1 + spec.gated)):
            raise ValueError(f"wrong shape: {list(self.x.shape)} to {list(self.out.shape)} by {spec.parts[0].module}")
        as_it_lies = self.select is None and self.weight.order is None
        takes = Operand(self.x, self.norm, self._operand) if as_it_lies else None
        gives = None if self._accumulates else self.out
        return Operation(self._bind, takes, gives, gives_norms=True, routes=self.routes)

    @cached_property
    def _operand(self) -> torch.Tensor:
        choices = by_vector(self.x if self.weight.order is None else self.out).shape[1]
        dtype = TORCH_TYPES[self.weight.dtype]
        return self.scratch.take("operand", dtype, len(self.out), choices, self.weight.spec.inputs)

    @property
    def _is_grouped(self) -> bool:
        return self.out.ndim == 3

    @property
    def _accumulates(self) -> bool:
        """Our kernel adds to `out` itself, and nothing is left to finish."""
        plain = not (self.weight.spec.gated or self.activation or self.cap) and self.weight.bias is None
        return self._is_grouped and self.update == "add" and plain and not self.weight.repacked

    def _bind(self, written: bool, following: Operand | None) -> list[Work]:
        ways = [(len(self.out), self._by_humming(following))] if self.weight.repacked else []
        for max_rows, tile in () if ways else self._tiles():
            ways.append((max_rows, self._multiply_and_finish(min(max_rows, len(self.out)), tile, following)))
            if max_rows >= len(self.out):
                break

        def run(size: StepSize) -> None:
            for work in next(works for max_rows, works in ways if size.rows <= max_rows):
                work(size)

        if written:
            return [run]
        by_choice = self._operand.shape[1] == by_vector(self.out).shape[1]
        options: dict[str, Any] = {
            "select": self.select,
            "order": self.weight.order,
            "routes": self.routes if by_choice else None,
        }
        return [norm_add(self.device, self.rows, self._operand, self.x, norm=self.norm, **options), run]

    def _tiles(self) -> Iterator[tuple[int, Tile | None]]:
        """Each tile, or None for cuBLAS, with the most rows that it takes."""
        chip, value_bytes, quantized = self.device.chip, self._operand.itemsize, bool(self.weight.spec.quantized)
        tiles = gemm_tiles(chip, value_bytes, quantized=quantized)
        if self._is_grouped:
            yield from ((tile.vectors * len(self.weight.data) // self.out.shape[1], tile) for tile in tiles[:-1])
            yield len(self.out), tiles[-1]
            return
        if quantized:
            yield tiles[0].vectors, tiles[0]
            if has_tensor_cores(chip, value_bytes):
                yield _MAX_FUSED_ROWS, tiles[1]
        yield len(self.out), None

    def _multiply_and_finish(self, max_rows: int, tile: Tile | None, following: Operand | None) -> list[Work]:
        weight, out = self.weight, by_vector(self.out)
        if tile and self._accumulates:
            return [multiply(self.device, self.rows, out[None], self._operand, weight, self.routes, tile, adds=True)]
        splits = self._splits(max_rows, tile) if tile else 1
        in_place = splits == 1 and self.update == "set" and not weight.spec.gated
        if in_place:
            sums = out[None]
        else:  # a gate's sums are the widest, and their product is about to be rounded anyway
            dtype = self._operand.dtype if weight.spec.gated and splits == 1 else torch.float32
            sums = self.scratch.take("sums", dtype, splits, max_rows, out.shape[1], weight.spec.outputs)

        if tile:
            works = [multiply(self.device, self.rows, sums, self._operand, weight, self.routes, tile)]
        else:
            works = [self._by_cublas(sums[0, :, 0], self._operand[:, 0])]
        if not in_place or self._late_bias is not None or self.activation or self.cap or following:
            works.append(self._finish(sums, following))
        return works

    def _by_humming(self, following: Operand | None) -> list[Work]:
        matrix, choices = self.weight.repacked, by_vector(self.out).shape[1]
        work, sums = humming.multiply(self.device, self.scratch, matrix, self._operand, choices, self.routes)
        return [work, self._finish(sums[None], following)]

    @property
    def _late_bias(self) -> torch.Tensor | None:
        """A GEMM of several experts adds its own."""
        return None if len(self.weight.data) > 1 else self.weight.bias

    def _finish(self, sums: torch.Tensor, following: Operand | None) -> Work:
        fused: dict[str, Any] = {"activation": self.activation, "cap": self.cap, "update": self.update}
        out, bias = by_vector(self.out), self._late_bias
        return finish(self.device, self.rows, out, sums, following, routes=self.routes, bias=bias, **fused)

    def _splits(self, max_rows: int, tile: Tile) -> int:
        spec = self.weight.spec
        if self._is_grouped and (self.out.shape[1] > 1 or spec.outputs > _MAX_SPLIT_GROUPED_OUTPUTS or spec.bias):
            return 1
        limit = min(
            PROGRAMS_PER_PROCESSOR * self.device.chip.processors // ceil_div(spec.outputs, tile.outputs),
            spec.inputs // _MIN_SPLIT_INPUTS,
            self.scratch.capacity("sums", torch.float32) // (max_rows * spec.outputs),
        )
        return next((splits for splits in _SPLITS if splits <= limit), 1)

    def _by_cublas(self, sums: torch.Tensor, operand: torch.Tensor) -> Work:
        """It takes its row count from the host, so in a graph it also fills the rows of padding."""
        device, spec = self.device, self.weight.spec
        if not spec.quantized:
            weights = float_view(self.weight)[0]
            return lambda size: device.multiply(sums[: size.rows], operand[: size.rows], weights)

        limit = self.scratch.capacity("unpacked", operand.dtype) // spec.inputs
        slab_rows = spec.outputs if spec.outputs <= limit else 1 << (limit.bit_length() - 1)  # whole tiles of cuBLAS
        slab = self.scratch.take("unpacked", operand.dtype, slab_rows, spec.inputs)
        unpacker = Unpacker(device, slab, self.weight)

        def run(size: StepSize) -> None:
            for first in range(0, spec.outputs, slab_rows):
                count = min(slab_rows, spec.outputs - first)
                unpacker.start(first, count)
                device.multiply(sums[: size.rows, first : first + count], operand[: size.rows], slab[:count])

        return run
