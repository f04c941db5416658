"""Per-layer embeddings: a vector for each token and layer, which that layer takes as an input of its own."""

from dataclasses import dataclass

from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer
from tonnage.spec.sublayers.mlps import Activation
from tonnage.spec.weights.tensors import Matrix, Norm


@dataclass(frozen=True)
class LayerInputs:
    """All layers' inputs, side by side: table_scale * table[token] + projection_scale * norm(projection(e)).

    e is the token's embedding, or an image's row in its place. The first pipeline stage computes them for all stages.
    """

    table: Matrix
    projection: Matrix
    norm: Norm  # of each layer's part
    table_scale: float
    projection_scale: float

    @property
    def buffers(self) -> dict[str, Buffer]:
        shape = (self.table.columns,)
        return {"layer_inputs": Buffer(Arena.LAYER_INPUTS, shape), "projected_inputs": Buffer(Arena.QKV, shape)}


@dataclass(frozen=True)
class InputGate(BodySpec):
    """The block through which a layer takes its own input: out(activation(gate x) * input)"""

    gate: Matrix
    out: Matrix
    activation: Activation

    @property
    def gated_width(self) -> int:
        return self.gate.outputs
