"""The one decoder. It records a ModelSpec's forward pass; the runner replays it."""

from tonnage.kernels.interface import Backend
from tonnage.layers.attention import add_attention
from tonnage.layers.frame import Frame, Memory, Weights, WeightsNeeded
from tonnage.layers.mlp import add_dense_mlp
from tonnage.models.spec import Attention, DenseMlp, ModelSpec
from tonnage.planner.plan import Plan


class Decoder:
    """`body` takes the step's tokens to `hidden`; `head` takes the selected rows of that to `logits`.

    If the embedding table is not resident, the runner writes the tokens' rows to `hidden` first.
    """

    def __init__(self, spec: ModelSpec, plan: Plan, backend: Backend, weights: Weights, memory: Memory) -> None:
        frame = Frame(backend, plan, weights, memory)
        self.body, self.pauses = frame.kernels, frame.pauses
        self.hidden = x = frame.buffer("hidden", spec.hidden_size)
        if plan.embedding_resident:
            self.body.embed(frame.rows, x, memory.step["tokens"], weights.matrices[spec.embedding])
        _record_angles(frame, spec, memory)

        for index, layer in enumerate(spec.layers):
            if index in plan.streamed_layers:
                self.pauses.append(WeightsNeeded(len(self.body), index))
            for branch in layer.branches:
                match branch.body:
                    case Attention():
                        add_attention(frame, x, branch.norm, branch.body, index)
                    case DenseMlp():
                        add_dense_mlp(frame, x, branch.norm, branch.body)

        self.logits = frame.buffer("logits", spec.vocab_size, plan.step.logit_rows)
        self.head = backend.record()
        count, rows = memory.selection[:1], memory.selection[1:]
        head, norm = weights.matrices[spec.head], weights.norms[spec.final_norm]
        self.head.linear(count, self.logits, x, head, select=rows, norm=norm)


def _record_angles(frame: Frame, spec: ModelSpec, memory: Memory) -> None:
    """Once a step for each distinct RoPE, in place of a table that would grow with the context."""
    ropes = dict.fromkeys(layer.mixer.rope for layer in spec.layers if layer.mixer)
    table, start = frame.buffer("angles", sum(2 * len(rope.frequencies) for rope in ropes)), 0
    for rope in ropes:
        frame.angles[rope] = table[:, start : (start := start + 2 * len(rope.frequencies))]
        frame.kernels.angles(frame.rows, frame.angles[rope], memory.step["positions"], rope)
