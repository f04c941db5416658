"""The one decoder. It records a ModelSpec's forward pass; the runner replays it."""

from dataclasses import replace

from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.attention import add_attention, add_latent_attention, add_linear_attention
from tonnage.layers.graph_builder import BranchIO, GraphBuilder, ImagesNeeded, Memory, Tail, Weights, WeightsNeeded
from tonnage.layers.mlp import add_dense_mlp, add_moe
from tonnage.layers.peers import Peers
from tonnage.planner.plan import RankPlan
from tonnage.spec.model import (
    Attention,
    Body,
    Branch,
    DenseMlp,
    LatentAttention,
    LinearAttention,
    Mixer,
    ModelSpec,
    Moe,
    Projection,
)


class Decoder:
    """`body` takes `hidden` through the stage's layers. In the first stage, it starts from the step's tokens.

    If the embedding table is not resident, the runner writes the tokens' rows to `hidden` first. `pauses` are the
    places where the host may have to act, in order.
    """

    def __init__(
        self, spec: ModelSpec, plan: RankPlan, backend: Backend, weights: Weights, memory: Memory, peers: Peers | None
    ) -> None:
        frame = GraphBuilder(backend, plan, weights, memory, peers)
        self.body, self.exchanges = frame.kernels, frame.exchanges
        self.hidden = x = frame.buffer("hidden", spec.hidden_size)
        if plan.layers.start == 0:
            _embed(frame, x, spec, plan, memory)
        _record_angles(frame, spec, memory)

        tail = len(self.body)
        for index in plan.layers:
            if index in plan.streamed_layers:
                frame.pauses.append(WeightsNeeded(len(self.body), index))
            for branch in spec.layers[index].branches:
                _add_branch(frame, x, branch, index)
                if isinstance(branch.body, Mixer):
                    tail = len(self.body)
        self.pauses = sorted([*frame.pauses, Tail(tail)], key=lambda pause: pause.position)


def _embed(frame: GraphBuilder, x: Tensor, spec: ModelSpec, plan: RankPlan, memory: Memory) -> None:
    tables, step = frame.weights.matrices, memory.step
    if plan.embedding_resident:
        frame.kernels.embed(frame.rows, x, step["tokens"], tables[spec.embedding])
        frame.add_up(x)
    if spec.embedding_scale != 1:
        frame.blend(x, x, scale=spec.embedding_scale)
    for matrix, indices in ((spec.position_embedding, step["positions"]), (spec.text_embedding, step["texts"])):
        if matrix:  # whichever of the checkpoint's rows it starts at, that one is for index 0
            table = replace(tables[matrix], spec=replace(matrix, parts=(replace(matrix.parts[0], start=0),)))
            frame.kernels.embed(frame.rows, x, indices, table, update="add")
    if spec.tower:
        frame.pauses.append(ImagesNeeded(len(frame.kernels)))


def _add_branch(frame: GraphBuilder, x: Tensor, branch: Branch, layer: int) -> None:
    norm = None if branch.normalized_residual else branch.norm
    if branch.normalized_residual:
        frame.blend(x, x, norm=branch.norm)
    if branch.is_plain and not frame.peers:
        _add_body(frame, BranchIO(x, norm, x, "add"), branch.body, layer)
        return
    out = frame.buffer("branch", x.shape[1])
    _add_body(frame, BranchIO(x, norm, out, "set"), branch.body, layer)
    if not isinstance(branch.body, Projection):  # which every rank computes whole
        frame.add_up(out)
    frame.blend(x, out, norm=branch.output_norm, scale=branch.output_scale, keep=branch.residual_scale)


def _add_body(frame: GraphBuilder, flow: BranchIO, body: Body, layer: int) -> None:
    match body:
        case Attention():
            add_attention(frame, flow, body, layer)
        case LatentAttention():
            add_latent_attention(frame, flow, body, layer)
        case LinearAttention():
            add_linear_attention(frame, flow, body)
        case DenseMlp():
            add_dense_mlp(frame, flow, body)
        case Moe():
            add_moe(frame, flow, body)
        case Projection():
            frame.linear(flow.out, flow.x, body.matrix, norm=flow.norm, update=flow.update)


def _record_angles(frame: GraphBuilder, spec: ModelSpec, memory: Memory) -> None:
    """Once a step for each distinct RoPE, in place of a table that would grow with the context."""
    if not spec.ropes:
        return
    table, start = frame.buffer("angles", sum(2 * len(rope.frequencies) for rope in spec.ropes)), 0
    for rope in spec.ropes:
        frame.angles[rope] = table[:, start : (start := start + 2 * len(rope.frequencies))]
        frame.kernels.angles(frame.rows, frame.angles[rope], memory.step["positions"], memory.step["lengths"], rope)
