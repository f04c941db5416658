"""The head of a pooling model, run on the host: a few small layers, then a norm or a classifier's activation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.runner.loader.checkpoint import PlainCheckpoint, read_float32
from tonnage.runner.loader.tensor_files import CHECK_CONFIG
from tonnage.spec.model import ModelSpec
from tonnage.spec.pooler import Dense, HeadActivation, Pooler

Floats = NDArray[np.float32]


def _softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


_ACTIVATIONS: Mapping[HeadActivation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": _softmax,
    "normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
}


class PoolingHead:
    """The layers that turn pooled hidden states into embeddings, class probabilities or scores."""

    def __init__(
        self, pooler: Pooler, hidden_size: int, weights: Sequence[tuple[Floats, Floats | None]], marks_pairs: bool
    ) -> None:
        self.pooler = pooler
        self.hidden_size = hidden_size
        self.outputs = pooler.outputs(hidden_size)
        self.widest = max([hidden_size, *(layer.outputs for layer in pooler.layers)])
        self.marks_pairs = marks_pairs  # the model is told where a pair's second text starts
        self._weights = weights

    @classmethod
    def load(cls, files: ModelFiles, spec: ModelSpec, pooler: Pooler, dummy_weights: bool) -> Self:
        weights = [_random(layer) if dummy_weights else _read(files, spec, layer) for layer in pooler.layers]
        return cls(pooler, spec.hidden_size, weights, bool(spec.text_embedding and spec.text_embedding.rows > 1))

    def apply(self, states: Floats, dimensions: int, activates: bool) -> Floats:
        """[row, hidden] to [row, dimensions]."""
        with np.errstate(all="ignore"):
            for layer, (weight, bias) in zip(self.pooler.layers, self._weights, strict=True):
                # Not `@`, whose BLAS has threads that compete with the kernels', and buffers that are not in the plan.
                states = np.einsum("ri,oi->ro", states, weight)
                if bias is not None:
                    states += bias
                states = _ACTIVATIONS[layer.activation](states)
            return _ACTIVATIONS[self.pooler.activation if activates else "identity"](states[:, :dimensions])


def _random(layer: Dense) -> tuple[Floats, None]:
    weight = np.random.default_rng(0).standard_normal((layer.outputs, layer.inputs), np.float32)
    weight *= 0.02
    return weight, None


def _read(files: ModelFiles, spec: ModelSpec, layer: Dense) -> tuple[Floats, Floats | None]:
    paths = [_own_file(files, layer.filename)] if layer.filename else files.weight_paths(spec.weight_stem)
    origin = f"{layer.filename} of {files.name}" if layer.filename else files.name
    weight, bias = f"{layer.module}.weight", f"{layer.module}.bias"
    with closing(PlainCheckpoint(origin, paths, spec.tensor_name)) as source:
        if bias in source.tensors and not layer.bias:
            raise InputError(f"{origin} has the tensor {bias}, which its architecture does not use")
        matrix = _floats(source, weight, (layer.outputs, layer.inputs))
        return matrix, _floats(source, bias, (layer.outputs,)) if layer.bias else None


def _own_file(files: ModelFiles, filename: str) -> Path:
    if (path := files.path(filename)) is None:
        raise InputError(f"{files.name} lacks {filename}: use a copy whose modules are all saved as safetensors")
    return path


def _floats(source: PlainCheckpoint, name: str, shape: tuple[int, ...]) -> Floats:
    if name not in source.tensors:
        raise InputError(
            f"{source.model} lacks the tensor {name}, a part of its head: "
            f"{CHECK_CONFIG}, or give --convert embed to do without a classifier"
        )
    source.require_form(name, FLOAT_TYPES, shape)
    return read_float32(source, name, shape)
