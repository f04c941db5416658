"""The one decoder. It records a ModelSpec's forward pass; the runner replays it."""

from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.attention import add_attention, add_latent_attention, add_linear_attention
from tonnage.layers.frame import Flow, Frame, Memory, Weights, WeightsNeeded
from tonnage.layers.mlp import add_dense_mlp, add_moe
from tonnage.layers.peers import Peers
from tonnage.models.spec import (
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
from tonnage.planner.plan import RankPlan


class Decoder:
    """`body` takes `hidden` through the stage's layers. In the first stage, it starts from the step's tokens.

    If the embedding table is not resident, the runner writes the tokens' rows to `hidden` first. From position `tail`
    on, nothing is cached and no row affects another, so only the rows that get logits need to run.
    """

    def __init__(
        self, spec: ModelSpec, plan: RankPlan, backend: Backend, weights: Weights, memory: Memory, peers: Peers | None
    ) -> None:
        frame = Frame(backend, plan, weights, memory, peers)
        self.body, self.pauses, self.exchanges = frame.kernels, frame.pauses, frame.exchanges
        self.hidden = x = frame.buffer("hidden", spec.hidden_size)
        if plan.layers.start == 0 and plan.embedding_resident:
            self.body.embed(frame.rows, x, memory.step["tokens"], weights.matrices[spec.embedding])
            frame.add_up(x)
        if plan.layers.start == 0 and spec.embedding_scale != 1:
            frame.blend(x, x, scale=spec.embedding_scale)
        _record_angles(frame, spec, memory)

        self.tail = len(self.body)
        for index in plan.layers:
            if index in plan.streamed_layers:
                self.pauses.append(WeightsNeeded(len(self.body), index))
                self.tail = len(self.body)
            for branch in spec.layers[index].branches:
                _add_branch(frame, x, branch, index)
                if isinstance(branch.body, Mixer):
                    self.tail = len(self.body)


def _add_branch(frame: Frame, x: Tensor, branch: Branch, layer: int) -> None:
    if branch.is_plain and not frame.peers:
        _add_body(frame, Flow(x, branch.norm, x, "add"), branch.body, layer)
        return
    if branch.normalized_residual:
        frame.blend(x, x, norm=branch.norm)
    out = frame.buffer("branch", x.shape[1])
    _add_body(frame, Flow(x, None if branch.normalized_residual else branch.norm, out, "set"), branch.body, layer)
    if not isinstance(branch.body, Projection):  # which every rank computes whole
        frame.add_up(out)
    frame.blend(x, out, norm=branch.output_norm, scale=branch.output_scale, keep=branch.residual_scale)


def _add_body(frame: Frame, flow: Flow, body: Body, layer: int) -> None:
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


def _record_angles(frame: Frame, spec: ModelSpec, memory: Memory) -> None:
    """Once a step for each distinct RoPE, in place of a table that would grow with the context."""
    table, start = frame.buffer("angles", sum(2 * len(rope.frequencies) for rope in spec.ropes)), 0
    for rope in spec.ropes:
        frame.angles[rope] = table[:, start : (start := start + 2 * len(rope.frequencies))]
        frame.kernels.angles(frame.rows, frame.angles[rope], memory.step["positions"], memory.step["lengths"], rope)
