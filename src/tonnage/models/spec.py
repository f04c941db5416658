"""One description of a model, layer by layer. The planner sums it and the decoder executes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tonnage.core.options import FloatType
from tonnage.models.rope import Rope

FLOAT_BYTES: dict[FloatType, int] = {"bf16": 2, "fp16": 2, "fp32": 4}

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Part:
    """A checkpoint module that holds some rows of a matrix, as `module.weight` and perhaps `module.bias`."""

    module: str
    rows: int


@dataclass(frozen=True)
class Matrix:
    """The weights of y = W x + b. Its parts are stacked, so that one product serves several projections."""

    parts: tuple[Part, ...]
    columns: int
    bias: bool = False
    gated: bool = False  # the first half of the rows gates the second half
    shard: Literal["rows", "columns"] = "rows"  # the axis that tensor parallelism cuts

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def parameters(self) -> int:
        return self.rows * (self.columns + self.bias)


@dataclass(frozen=True)
class Norm:
    """RMS normalization, scaled by `offset + module.weight`."""

    module: str
    size: int
    eps: float
    offset: float = 0.0

    @property
    def parameters(self) -> int:
        return self.size


Weight = Matrix | Norm


@dataclass(frozen=True)
class Attention:
    """Causal attention with grouped keys and values; with a `window`, a token sees that many, itself included."""

    qkv: Matrix
    out: Matrix
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None

    def weights(self) -> Iterator[Weight]:
        yield from (self.qkv, self.out)


@dataclass(frozen=True)
class DenseMlp:
    """down(activation(gate x) * up x)"""

    gate_up: Matrix
    down: Matrix
    activation: Activation

    def weights(self) -> Iterator[Weight]:
        yield from (self.gate_up, self.down)


Mixer = Attention
Mlp = DenseMlp


@dataclass(frozen=True)
class Branch:
    """x + body(norm(x))"""

    norm: Norm
    body: Mixer | Mlp

    def weights(self) -> Iterator[Weight]:
        yield self.norm
        yield from self.body.weights()


@dataclass(frozen=True)
class Layer:
    """Its branches in order: usually a mixer and then an MLP, but either may be absent."""

    branches: tuple[Branch, ...]

    @property
    def mixer(self) -> Mixer | None:
        return next((branch.body for branch in self.branches if isinstance(branch.body, Mixer)), None)

    def weights(self) -> Iterator[Weight]:
        for branch in self.branches:
            yield from branch.weights()


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    dtype: FloatType  # of the weights in memory
    max_context: int
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix  # equal to `embedding` when the two are tied

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def hidden_size(self) -> int:
        return self.embedding.columns

    @property
    def tied(self) -> bool:
        return self.head == self.embedding

    def weights(self) -> Iterator[Weight]:
        """Every weight, once."""
        yield self.embedding
        for layer in self.layers:
            yield from layer.weights()
        yield self.final_norm
        if not self.tied:
            yield self.head

    @property
    def parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights())
