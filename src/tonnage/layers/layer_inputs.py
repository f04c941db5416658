"""Per-layer embeddings: computing every layer's input, and the block that takes one in."""

from tonnage.kernels.interface import Tensor
from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.sublayers.layer_inputs import InputGate, LayerInputs


def add_layer_inputs(graph: GraphBuilder, embeddings: Tensor, spec: LayerInputs) -> None:
    """`graph.layer_inputs` holds the table's rows, and ends up holding the inputs."""
    projected, layers = graph.tensor(spec.buffers["projected_inputs"]), spec.table.columns // spec.norm.size
    graph.linear(projected, embeddings, spec.projection)
    inputs, parts = by_head(graph.layer_inputs, layers), by_head(projected, layers)
    graph.norm_add(inputs, parts, norm=spec.norm, scale=spec.projection_scale, keep=spec.table_scale)


def add_input_gate(graph: GraphBuilder, io: BranchIO, spec: InputGate, layer: int) -> None:
    """out(activation(gate x) * input). Nothing else reads this layer's input, so the product overwrites it."""
    width = spec.gate.outputs
    own = graph.layer_inputs[:, layer * width : (layer + 1) * width]
    graph.linear(own, io.x, spec.gate, norm=io.norm, activation=spec.activation, update="multiply")
    graph.linear(io.out, own, spec.out, update=io.update)
