"""The one decoder. It records a ModelSpec's forward pass; the runner replays it."""

from collections.abc import Mapping
from dataclasses import replace

from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.attention import add_attention, add_latent_attention, add_linear_attention
from tonnage.layers.delta_net import add_gated_delta_net
from tonnage.layers.graph_builder import (
    BranchIO,
    CachesWritten,
    GraphBuilder,
    ImagesNeeded,
    Memory,
    Tail,
    Weights,
    WeightsNeeded,
)
from tonnage.layers.layer_inputs import add_input_gate, add_layer_inputs
from tonnage.layers.mamba import add_mamba2
from tonnage.layers.mlp import add_dense_mlp, add_moe
from tonnage.layers.peers import Peers
from tonnage.layers.short_conv import add_short_conv
from tonnage.planner.plan import RankPlan
from tonnage.spec.layer import Body, Branch, Projection, SideBySide, WholeBody
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.buffers import Buffer
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.layer_inputs import InputGate
from tonnage.spec.sublayers.mamba import Mamba2
from tonnage.spec.sublayers.mixers import Attention, LatentAttention, LinearAttention, Mixer, ShortConv
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.weights.tensors import Matrix


class Decoder:
    """The recorded forward pass of one pipeline stage.

    `body` takes `hidden_states` through the stage's layers. In the first stage, it starts from the step's tokens.

    `carried` is all that a row brings from one layer to the next, and so from one stage to the next. Before `body`
    runs, the runner writes the tokens' rows of each table in `looked_up`, which is not resident, to its tensor. `hooks`
    are the places where the host may have to act, in order.
    """

    def __init__(
        self, spec: ModelSpec, plan: RankPlan, backend: Backend, weights: Weights, memory: Memory, peers: Peers | None
    ) -> None:
        graph = GraphBuilder(spec, backend, plan, weights, memory, peers)
        self.body, self.exchanges = graph.kernels, graph.exchanges
        buffers = spec.buffers(tensor_parallel=peers is not None)
        self.hidden_states = x = graph.tensor(buffers["hidden_states"])
        self.deepstack: Tensor = graph.tensor(buffers["deepstack"]) if "deepstack" in buffers else None
        self.carried = [x]
        if spec.layer_inputs:
            graph.layer_inputs = graph.tensor(buffers["layer_inputs"])
            self.carried.append(graph.layer_inputs)
        self.looked_up: dict[Matrix, Tensor] = {}
        if plan.layers.start == 0:
            for table, out in zip(spec.token_tables, self.carried, strict=True):
                if plan.embedding_resident or table not in spec.offloadable_tables:
                    graph.kernels.embed(graph.rows, out, memory.step["tokens"], weights.matrices[table])
                    graph.all_reduce(out)
                else:
                    self.looked_up[table] = out
            _complete_inputs(graph, x, spec, memory)
        if spec.ropes:
            _record_cos_sin(graph, graph.tensor(buffers["cos_sin"]), spec, memory)

        tail = len(self.body)
        for index in plan.layers:
            if index == spec.caching_layers:
                graph.hooks.append(CachesWritten(len(self.body)))
            if index in plan.streamed_layers:
                graph.hooks.append(WeightsNeeded(len(self.body), index))
            for branch in spec.layers[index].branches:
                _add_branch(graph, x, branch, index, buffers)
                if any(isinstance(body, Mixer) for body in branch.bodies):
                    tail = len(self.body)
            if self.deepstack is not None and index < self.deepstack.shape[1]:
                graph.add_deepstack(x, self.deepstack[:, index])
                tail = len(self.body)
        self.hooks = sorted([*graph.hooks, Tail(tail)], key=lambda hook: hook.position)


def _complete_inputs(graph: GraphBuilder, x: Tensor, spec: ModelSpec, memory: Memory) -> None:
    """From the tokens' rows of the tables to what the layers take."""
    tables, step = graph.weights.matrices, memory.step
    if spec.embedding_norm or spec.embedding_scale != 1:
        graph.norm_add(x, x, norm=spec.embedding_norm, scale=spec.embedding_scale)
    for matrix, indices in ((spec.position_embedding, step["positions"]), (spec.text_embedding, step["texts"])):
        if matrix:  # whichever of the checkpoint's rows it starts at, that one is for index 0
            table = replace(tables[matrix], spec=replace(matrix, parts=(replace(matrix.parts[0], start=0),)))
            graph.kernels.embed(graph.rows, x, indices, table, update="add")
    if spec.tower:
        graph.hooks.append(ImagesNeeded(len(graph.kernels)))
    if spec.layer_inputs:
        add_layer_inputs(graph, x, spec.layer_inputs)


def _add_branch(graph: GraphBuilder, x: Tensor, branch: Branch, layer: int, buffers: Mapping[str, Buffer]) -> None:
    source, norm = x, branch.norm
    if branch.normalized_residual or branch.norms_apart:
        source, norm = graph.tensor(buffers["normed"]) if branch.norms_apart else x, None
        graph.norm_add(source, x, norm=branch.norm)
    if branch.is_plain and not graph.peers:
        _add_body(graph, BranchIO(source, norm, x, "add"), branch.body, layer)
        return
    out, scalar = graph.tensor(buffers["branch_out"]), graph.weights.scalars[branch.scalar] if branch.scalar else 1
    _add_whole_body(graph, BranchIO(source, norm, out, "set"), branch.body, layer)
    scale, keep = scalar * branch.output_scale, scalar * branch.residual_scale
    graph.norm_add(x, out, norm=branch.output_norm, scale=scale, keep=keep)


def _add_side_by_side(graph: GraphBuilder, io: BranchIO, spec: SideBySide, layer: int) -> None:
    assert io.norm is None and io.update == "set", "each side has its own norm, and none may overwrite x"
    out = graph.buffers(spec)["side_out"]
    for index, side in enumerate(spec.branches):
        _add_whole_body(graph, BranchIO(io.x, side.norm, out, "set"), side.body, layer)
        graph.norm_add(io.out, out, norm=side.output_norm, scale=side.output_scale, keep=1 if index else 0)


def _add_whole_body(graph: GraphBuilder, io: BranchIO, body: Body, layer: int) -> None:
    """The body, with its output summed over the tensor-parallel ranks."""
    _add_body(graph, io, body, layer)
    if not isinstance(body, WholeBody):
        graph.all_reduce(io.out)


def _add_body(graph: GraphBuilder, io: BranchIO, body: Body, layer: int) -> None:
    match body:
        case Attention():
            add_attention(graph, io, body, layer)
        case LatentAttention():
            add_latent_attention(graph, io, body, layer)
        case LinearAttention():
            add_linear_attention(graph, io, body, layer)
        case GatedDeltaNet():
            add_gated_delta_net(graph, io, body, layer)
        case Mamba2():
            add_mamba2(graph, io, body, layer)
        case ShortConv():
            add_short_conv(graph, io, body, layer)
        case DenseMlp():
            add_dense_mlp(graph, io, body)
        case Moe():
            add_moe(graph, io, body, layer)
        case SideBySide():
            _add_side_by_side(graph, io, body, layer)
        case InputGate():
            add_input_gate(graph, io, body, layer)
        case Projection():
            graph.linear(io.out, io.x, body.matrix, norm=io.norm, update=io.update)


def _record_cos_sin(graph: GraphBuilder, table: Tensor, spec: ModelSpec, memory: Memory) -> None:
    """Once a step for each distinct RoPE, in place of a table that would grow with the context."""
    start, axes = 0, spec.tower.mrope_axes if spec.tower else ()
    positions, lengths = memory.step["mrope_positions" if axes else "positions"], memory.step["lengths"]
    for rope in spec.ropes:
        width = 2 * len(rope.frequencies)
        graph.cos_sin[rope] = table[:, start : start + width]
        start += width
        graph.kernels.rope_cos_sin(graph.rows, graph.cos_sin[rope], positions, lengths, replace(rope, axes=axes))
