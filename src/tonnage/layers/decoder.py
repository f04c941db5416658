"""The one decoder. It records a ModelSpec's forward pass; the runner replays it."""

from collections.abc import Mapping
from dataclasses import replace

from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.attention import add_attention, add_latent_attention, add_linear_attention
from tonnage.layers.delta_net import add_gated_delta_net
from tonnage.layers.graph_builder import BranchIO, GraphBuilder, ImagesNeeded, Memory, Tail, Weights, WeightsNeeded
from tonnage.layers.mlp import add_dense_mlp, add_moe
from tonnage.layers.peers import Peers
from tonnage.planner.plan import RankPlan
from tonnage.spec.buffers import Buffer
from tonnage.spec.delta_net import GatedDeltaNet
from tonnage.spec.layer import Body, Branch, Projection
from tonnage.spec.mixers import Attention, LatentAttention, LinearAttention, Mixer
from tonnage.spec.mlps import DenseMlp, Moe
from tonnage.spec.model import ModelSpec


class Decoder:
    """The recorded forward pass of one pipeline stage.

    `body` takes `hidden_states` through the stage's layers. In the first stage, it starts from the step's tokens.

    If the embedding table is not resident, the runner writes the tokens' rows to `hidden_states` first. `hooks` are the
    places where the host may have to act, in order.
    """

    def __init__(
        self, spec: ModelSpec, plan: RankPlan, backend: Backend, weights: Weights, memory: Memory, peers: Peers | None
    ) -> None:
        graph = GraphBuilder(spec, backend, plan, weights, memory, peers)
        self.body, self.exchanges = graph.kernels, graph.exchanges
        buffers = spec.buffers(tensor_parallel=peers is not None)
        self.hidden_states = x = graph.tensor(buffers["hidden_states"])
        self.deepstack: Tensor = graph.tensor(buffers["deepstack"]) if "deepstack" in buffers else None
        if plan.layers.start == 0:
            _embed(graph, x, spec, plan, memory)
        if spec.ropes:
            _record_cos_sin(graph, graph.tensor(buffers["cos_sin"]), spec, memory)

        tail = len(self.body)
        for index in plan.layers:
            if index in plan.streamed_layers:
                graph.hooks.append(WeightsNeeded(len(self.body), index))
            for branch in spec.layers[index].branches:
                _add_branch(graph, x, branch, index, buffers)
                if isinstance(branch.body, Mixer):
                    tail = len(self.body)
            if self.deepstack is not None and index < self.deepstack.shape[1]:
                graph.add_deepstack(x, self.deepstack[:, index])
                tail = len(self.body)
        self.hooks = sorted([*graph.hooks, Tail(tail)], key=lambda hook: hook.position)


def _embed(graph: GraphBuilder, x: Tensor, spec: ModelSpec, plan: RankPlan, memory: Memory) -> None:
    tables, step = graph.weights.matrices, memory.step
    if plan.embedding_resident:
        graph.kernels.embed(graph.rows, x, step["tokens"], tables[spec.embedding])
        graph.all_reduce(x)
    if spec.embedding_scale != 1:
        graph.norm_add(x, x, scale=spec.embedding_scale)
    for matrix, indices in ((spec.position_embedding, step["positions"]), (spec.text_embedding, step["texts"])):
        if matrix:  # whichever of the checkpoint's rows it starts at, that one is for index 0
            table = replace(tables[matrix], spec=replace(matrix, parts=(replace(matrix.parts[0], start=0),)))
            graph.kernels.embed(graph.rows, x, indices, table, update="add")
    if spec.tower:
        graph.hooks.append(ImagesNeeded(len(graph.kernels)))


def _add_branch(graph: GraphBuilder, x: Tensor, branch: Branch, layer: int, buffers: Mapping[str, Buffer]) -> None:
    norm = None if branch.normalized_residual else branch.norm
    if branch.normalized_residual:
        graph.norm_add(x, x, norm=branch.norm)
    if branch.is_plain and not graph.peers:
        _add_body(graph, BranchIO(x, norm, x, "add"), branch.body, layer)
        return
    out = graph.tensor(buffers["branch_out"])
    _add_body(graph, BranchIO(x, norm, out, "set"), branch.body, layer)
    if not isinstance(branch.body, Projection):  # which every rank computes whole
        graph.all_reduce(out)
    graph.norm_add(x, out, norm=branch.output_norm, scale=branch.output_scale, keep=branch.residual_scale)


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
        case DenseMlp():
            add_dense_mlp(graph, io, body)
        case Moe():
            add_moe(graph, io, body)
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
