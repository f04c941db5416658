"""The one decoder. It records a ModelSpec's forward pass; the runner replays it."""

from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.attention import add_attention, add_latent_attention, add_linear_attention
from tonnage.layers.frame import Flow, Frame, Memory, Weights, WeightsNeeded
from tonnage.layers.mlp import add_dense_mlp, add_moe
from tonnage.models.spec import (
    Attention,
    Body,
    Branch,
    DenseMlp,
    LatentAttention,
    LinearAttention,
    ModelSpec,
    Moe,
    Projection,
)
from tonnage.planner.plan import RankPlan


class Decoder:
    """`body` takes the step's tokens to `hidden`; `head` takes the selected rows of that to `logits`.

    If the embedding table is not resident, the runner writes the tokens' rows to `hidden` first.
    """

    def __init__(self, spec: ModelSpec, plan: RankPlan, backend: Backend, weights: Weights, memory: Memory) -> None:
        frame = Frame(backend, plan, weights, memory)
        self.body, self.pauses = frame.kernels, frame.pauses
        self.hidden = x = frame.buffer("hidden", spec.hidden_size)
        if plan.embedding_resident:
            self.body.embed(frame.rows, x, memory.step["tokens"], weights.matrices[spec.embedding])
        if spec.embedding_scale != 1:
            frame.blend(x, x, scale=spec.embedding_scale)
        _record_angles(frame, spec, memory)

        for index, layer in enumerate(spec.layers):
            if index in plan.streamed_layers:
                self.pauses.append(WeightsNeeded(len(self.body), index))
            for branch in layer.branches:
                _add_branch(frame, x, branch, index)

        self.logits = frame.array("logits", "float32", plan.step.logit_rows, spec.vocab_size)
        self.head = backend.record()
        count, rows = memory.selection[:1], memory.selection[1:]
        head, norm = weights.matrices[spec.head], weights.norm(spec.final_norm)
        self.head.linear(count, self.logits, x, head, select=rows, norm=norm, cap=spec.logit_cap)


def _add_branch(frame: Frame, x: Tensor, branch: Branch, layer: int) -> None:
    if branch.is_plain:
        _add_body(frame, Flow(x, branch.norm, x, "add"), branch.body, layer)
        return
    if branch.normalized_residual:
        frame.blend(x, x, norm=branch.norm)
    out = frame.buffer("branch", x.shape[1])
    _add_body(frame, Flow(x, None if branch.normalized_residual else branch.norm, out, "set"), branch.body, layer)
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
