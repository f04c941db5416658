"""The head of a pooling model, run on the host: a few small layers, then a norm or a classifier's activation."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.runner.loader.checkpoint import PlainCheckpoint, read_float32
from tonnage.runner.loader.tensor_files import CHECK_CONFIG
from tonnage.spec.model import ModelSpec
from tonnage.spec.pooler import Dense, HeadActivation, Pooler, Token
from tonnage.spec.weights.tensors import Vector
from tonnage.text.tokenizer.base import Tokenizer

Floats = NDArray[np.float32]


class LayerWeights(NamedTuple):
    """The values of one `Dense` layer."""

    matrix: Floats
    bias: Floats | None = None
    norm: tuple[Floats, ...] = ()  # its scale and its bias


def _gelu(x: Floats) -> Floats:
    """NumPy has no erf."""
    result: Floats = np.fromiter(map(math.erf, (x * np.float32(0.5**0.5)).flat), np.float32, x.size).reshape(x.shape)
    result += 1
    result *= x / 2
    return result


def _layer_norm(x: Floats, eps: float, scale: Floats, bias: Floats) -> Floats:
    result: Floats = x - x.mean(axis=-1, keepdims=True)
    result /= np.sqrt(np.square(result).mean(axis=-1, keepdims=True) + eps)
    result *= scale
    result += bias
    return result


def _softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


_ACTIVATIONS: Mapping[HeadActivation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": _softmax,
    "normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
}


class PoolingHead:
    """The layers that turn pooled hidden states into embeddings, class probabilities or scores."""

    def __init__(self, pooler: Pooler, hidden_size: int, weights: Sequence[LayerWeights], marks_pairs: bool) -> None:
        self.pooler = pooler
        self.hidden_size = hidden_size
        self.outputs = pooler.outputs(hidden_size)
        self.widest = max([hidden_size, *(layer.outputs for layer in pooler.layers)])
        self.marks_pairs = marks_pairs  # the model is told where a pair's second text starts
        self._weights = weights

    @classmethod
    def load(
        cls, files: ModelFiles, spec: ModelSpec, pooler: Pooler, tokenizer: Tokenizer, dummy_weights: bool
    ) -> Self:
        weights = [_random(layer) if dummy_weights else _read(files, spec, layer, tokenizer) for layer in pooler.layers]
        return cls(pooler, spec.hidden_size, weights, bool(spec.text_embedding and spec.text_embedding.rows > 1))

    def apply(self, states: Floats, dimensions: int, activates: bool) -> Floats:
        """[row, hidden] to [row, dimensions]."""
        with np.errstate(all="ignore"):
            for layer, (weight, bias, norm) in zip(self.pooler.layers, self._weights, strict=True):
                # Not `@`, whose BLAS has threads that compete with the kernels', and buffers that are not in the plan.
                states = np.einsum("ri,oi->ro", states, weight)
                if bias is not None:
                    states += bias
                states = _ACTIVATIONS[layer.activation](states)
                if layer.norm and norm:
                    states = _layer_norm(states, layer.norm.eps, *norm)
            return _ACTIVATIONS[self.pooler.activation if activates else "identity"](states[:, :dimensions])


def _random(layer: Dense) -> LayerWeights:
    weight = np.random.default_rng(0).standard_normal((layer.outputs, layer.inputs), np.float32)
    weight *= 0.02
    return LayerWeights(weight)


def _read(files: ModelFiles, spec: ModelSpec, layer: Dense, tokenizer: Tokenizer) -> LayerWeights:
    paths = [_own_file(files, layer.filename)] if layer.filename else files.weight_paths(spec.weight_stem)
    origin = f"{layer.filename} of {files.name}" if layer.filename else files.name
    weight, bias = f"{layer.module}.weight", f"{layer.module}.bias"
    with closing(PlainCheckpoint(origin, paths, spec.tensor_name)) as source:
        if bias in source.tensors and not layer.bias:
            raise InputError(f"{origin} has the tensor {bias}, which its architecture does not use")
        if layer.tokens:
            return LayerWeights(_token_rows(source, spec, layer, tokenizer))
        return LayerWeights(
            _floats(source, weight, (layer.outputs, layer.inputs)),
            _floats(source, bias, (layer.outputs,)) if layer.bias else None,
            tuple(_vector(source, vector) for vector in layer.norm.vectors) if layer.norm else (),
        )


def _token_rows(source: PlainCheckpoint, spec: ModelSpec, layer: Dense, tokenizer: Tokenizer) -> Floats:
    """The tokens' rows of the LM head. A head that is stored is used, even if the config ties it to the embedding."""
    name = f"{spec.head_module}.weight"
    name = name if name in source.tensors else f"{layer.module}.weight"
    _require(source, name, (spec.vocab_size, layer.inputs))

    def row(token: Token) -> Floats:
        index = token if isinstance(token, int) else tokenizer.token_id(token)
        if index is None or index >= spec.vocab_size:
            raise InputError(
                f"the score of {source.model} is to come from the token {token!r:.80}, which is not in its vocabulary: "
                "give classifier_from_token the tokenizer's own spelling, and leave out --skip-tokenizer-init",
                "classifier_from_token",
            )
        return read_float32(source, name, (layer.inputs,), index * layer.inputs)

    rows = np.stack([row(token) for token in layer.tokens])
    if layer.baseline is not None:
        rows -= row(layer.baseline)
    return rows


def _vector(source: PlainCheckpoint, vector: Vector) -> Floats:
    return _floats(source, vector.name, (vector.size,)) if vector.stored else np.zeros(vector.size, np.float32)


def _own_file(files: ModelFiles, filename: str) -> Path:
    if (path := files.path(filename)) is None:
        raise InputError(f"{files.name} lacks {filename}: use a copy whose modules are all saved as safetensors")
    return path


def _floats(source: PlainCheckpoint, name: str, shape: tuple[int, ...]) -> Floats:
    _require(source, name, shape)
    return read_float32(source, name, shape)


def _require(source: PlainCheckpoint, name: str, shape: tuple[int, ...]) -> None:
    if name not in source.tensors:
        raise InputError(
            f"{source.model} lacks the tensor {name}, a part of its head: "
            f"{CHECK_CONFIG}, or give --convert embed to do without a classifier"
        )
    source.require_form(name, FLOAT_TYPES, shape)
