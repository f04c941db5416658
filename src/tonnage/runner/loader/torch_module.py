"""Loads a part of a model that transformers runs, such as an image tower. It imports torch only when it is called."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.core.options import FloatType
from tonnage.core.sizes import MIB
from tonnage.runner.loader.checkpoint import Checkpoint, TensorSource
from tonnage.runner.loader.quantized_module import QuantizedModule
from tonnage.runner.loader.tensor_files import CHECK_CONFIG, PIECE_BYTES, TensorFiles

if TYPE_CHECKING:
    import torch

_Module = TypeVar("_Module", bound="torch.nn.Module")

_TORCH_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_WIDENED_BYTES = 4 * MIB  # of a matrix's rows that are in fp32 at a time


def torch_type(dtype: FloatType) -> "torch.dtype":
    import torch

    return getattr(torch, _TORCH_TYPES[dtype])  # type: ignore[no-any-return]


def load_module(
    build: Callable[[], _Module],
    source: TensorSource,
    dtype: FloatType,
    device: str = "cpu",
    stored_name: Callable[[str], str] = str,
    advance: Callable[[int], None] = lambda size_bytes: None,
) -> _Module:
    """Call `build` without allocating, then read each parameter into its place. A tied one goes by its first name.

    On a GPU, the module holds and computes in `dtype`. A CPU multiplies 16-bit floats slowly, so there it computes in
    fp32: only the matrices of `Linear` and `Embedding` layers are kept in `dtype`, and are widened as they are used.
    A quantized matrix becomes floats as it is read.
    """
    import torch

    with torch.device("meta"):
        module = build()
    _compute_buffers(module, device)
    loaded: dict[torch.Tensor, torch.nn.Parameter] = {}
    for path, layer in module.named_modules():
        is_linear, is_table = type(layer) is torch.nn.Linear, isinstance(layer, torch.nn.Embedding)
        for key, empty in list(layer.named_parameters(recurse=False)):
            if empty not in loaded:
                name = stored_name(f"{path}.{key}".removeprefix("."))
                keeps_dtype = device != "cpu" or (key == "weight" and (is_linear or is_table))
                values = torch.empty(empty.shape, dtype=torch_type(dtype if keeps_dtype else "fp32"), device=device)
                if quantized := _quantized(source, name, tuple(empty.shape)):
                    _dequantize(values, quantized)
                else:
                    _check(source, name, tuple(empty.shape))
                    _fill(values, source, name)
                advance(values.nbytes)
                loaded[empty] = torch.nn.Parameter(values, requires_grad=False)
            setattr(layer, key, loaded[empty])
        if device == "cpu" and dtype != "fp32":
            if is_linear:
                layer.forward = functools.partial(_widened_linear, layer.weight, layer.bias)
            elif is_table:
                layer.register_forward_hook(lambda _layer, _inputs, rows: rows.float())
    return module.eval()


def _compute_buffers(module: "torch.nn.Module", device: str) -> None:
    """Tables such as positions and frequencies are not stored. While the parameters are empty, only these are set."""
    import torch
    from transformers import PreTrainedModel

    for layer in module.modules():
        for key, empty in list(layer.named_buffers(recurse=False)):
            setattr(layer, key, torch.zeros_like(empty, device=device))
    for layer in module.modules():
        if isinstance(layer, PreTrainedModel):
            layer.initialize_weights()  # type: ignore[no-untyped-call]


def _quantized(source: TensorSource, name: str, shape: tuple[int, ...]) -> QuantizedModule | None:
    module, _, key = name.rpartition(".")
    is_matrix = key == "weight" and len(shape) == 2
    return source.tower_module(module, *shape) if is_matrix and isinstance(source, Checkpoint) else None


def _dequantize(values: "torch.Tensor", module: QuantizedModule) -> None:
    import torch

    for first, rows in module.floats(range(module.rows), range(module.columns), np.empty(PIECE_BYTES, np.uint8)):
        values[first : first + len(rows)] = torch.from_numpy(rows)


def _check(source: TensorSource, name: str, shape: tuple[int, ...]) -> None:
    if not isinstance(source, TensorFiles):  # random weights have every name and shape
        return
    if name not in source.tensors:
        raise InputError(f"{source.model} lacks the tensor {name!r}: {CHECK_CONFIG}, and that it is stored as floats")
    source.require_form(name, FLOAT_TYPES, shape)


def _fill(values: "torch.Tensor", source: TensorSource, name: str) -> None:
    import torch

    stored, buffer, offset = torch_type(source.dtype(name)), torch.empty(PIECE_BYTES, dtype=torch.uint8), 0
    for place in torch.split(values.view(-1), PIECE_BYTES // stored.itemsize):
        piece = buffer[: len(place) * stored.itemsize]
        source.read(name, offset, piece.numpy())
        place.copy_(piece.view(stored))
        offset += len(piece)


def _widened_linear(weight: "torch.Tensor", bias: "torch.Tensor | None", inputs: "torch.Tensor") -> "torch.Tensor":
    import torch

    rows = inputs.reshape(-1, weight.shape[1]).float()
    outputs = rows.new_empty(len(rows), len(weight))
    step = max(1, _WIDENED_BYTES // (4 * weight.shape[1]))
    for some, into in zip(torch.split(weight, step), torch.split(outputs, step, dim=1), strict=True):
        torch.mm(rows, some.float().T, out=into)
    if bias is not None:
        outputs += bias
    return outputs.view(*inputs.shape[:-1], len(weight))
