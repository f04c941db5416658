"""The kernel interface on a GPU. All runs in order on one stream, but for the copies of pages and layers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from tonnage.core.sequences import TokenLogprobs
from tonnage.kernels.cuda.attention.pages import PageCopier
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.gemm.ggml.layout import pack_blocks
from tonnage.kernels.cuda.launch import Scratch, Uploads
from tonnage.kernels.cuda.libraries import quantized
from tonnage.kernels.cuda.program import CudaProgram, Sizes
from tonnage.kernels.cuda.sampling.sampler import Sampler
from tonnage.kernels.interface import CopyStream, HostBytes, PackedMatrix, SampleRequest, StagedBuffer, StepSize, Tensor
from tonnage.kernels.torch_weights import TorchPacker
from tonnage.kernels.weight_tiles import WeightTile
from tonnage.spec.sublayers.buffers import Arena

# The plan's buffers that are allocated after the weights.
_ACTIVATIONS = (*Arena, "logits", "operand", "sums", "unpacked", "library_outputs")


class CudaBackend(TorchPacker):
    """The `Backend` for NVIDIA GPUs."""

    def __init__(
        self,
        device: Device,
        buffers: Mapping[str, int],
        graph_rows: Sequence[int] = (),
        choice: KernelChoice | None = None,
        draft_graph_rows: Sequence[int] = (),
    ) -> None:
        """Without a `choice`, the device keeps its own."""
        chip, device.choice = device.chip, choice or device.choice
        self.name = f"{chip.name}, sm_{chip.architecture}, Triton {triton.__version__}, torch {torch.__version__}"
        self._device, self._sizes = device, Sizes(graph_rows, draft_graph_rows)
        self._scratch, self._uploads = Scratch(device, buffers), Uploads(device)
        self._activation_bytes = sum(buffers.get(name, 0) for name in _ACTIVATIONS)
        self._copier = PageCopier(device) if "kv_staging" in buffers else None

    def allocate(self, size_bytes: int) -> Tensor:
        return self._device.allocate(size_bytes)

    def populating(self, buffer: Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate_pinned(self, size_bytes: int) -> HostBytes:
        return self._device.allocate_pinned(size_bytes)

    def allocate_staged(self, size_bytes: int) -> StagedBuffer:
        return StagedBuffer(self.allocate_pinned(size_bytes), self.allocate(size_bytes))

    def send(self, staged: StagedBuffer, start: int, stop: int) -> None:
        self._uploads.send(staged.device[start:stop], staged.host[start:stop])

    def copy_stream(self) -> CopyStream:
        return self._device.copy_stream()

    def copy_pages(self, pool: Tensor, slots: Tensor, staged: Tensor, *, inward: bool) -> None:
        assert self._copier
        self._copier.copy(pool, slots, staged, inward)

    def view(self, buffer: Tensor, dtype: Literal["float32", "int32"]) -> Tensor:
        return buffer.view(getattr(torch, dtype))

    def write(self, tensor: Tensor, values: NDArray[np.float32] | NDArray[np.int32]) -> None:
        self._uploads.send(tensor, values)

    def read(self, tensor: Tensor) -> Callable[[], NDArray[np.float32]]:
        """The rows land in torch's cache of pinned memory, and are copied out so that it can reuse their room."""
        landing: torch.Tensor = tensor.to("cpu", non_blocking=True, copy=True)
        wait = self._device.mark()

        def rows() -> NDArray[np.float32]:
            wait()
            return landing.numpy().copy()

        return rows

    def on_device(self, values: NDArray[Any]) -> torch.Tensor:
        """The packer's temporaries take the room of the activations, which are allocated after the weights."""
        if values.ndim == 2 and values.strides[0] < values.strides[1]:  # the GPU transposes faster
            return self.on_device(values.T).T
        tensor = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=self._device.place)
        self._uploads.send(tensor, values)
        return tensor

    def pack_tile(self, matrix: PackedMatrix, tile: WeightTile) -> None:
        if tile.plane == "blocks":
            pack_blocks(matrix, tile, self.on_device)
        else:
            super().pack_tile(matrix, tile)

    def repack(self, matrix: PackedMatrix) -> PackedMatrix:
        layer = quantized.choose_layer(self._device, matrix, self._activation_bytes)
        if layer is None:
            return matrix
        self._device.trim()  # blocks that torch keeps from other shapes would add up
        return quantized.repack(self._device, matrix, layer)

    def record(self) -> CudaProgram:
        self._device.trim()
        return CudaProgram(self._device, self._scratch, self._sizes)

    def expect(self, size: StepSize) -> None:
        self._sizes.expect(size)

    def sample(
        self, logits: Tensor, requests: Sequence[SampleRequest], sampled: Tensor
    ) -> Callable[[], list[TokenLogprobs]]:
        return self._sampler.sample(logits, requests, sampled)

    def feed(self, tokens: Tensor, sampled: Tensor) -> None:
        self._sampler.feed(tokens, sampled)

    def close(self) -> None:
        device = self._device
        vars(self).clear()
        device.close()

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._device, self._scratch, self._uploads)
