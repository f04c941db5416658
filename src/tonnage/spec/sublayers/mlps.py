"""The specs of the feed-forward blocks: dense MLPs and mixtures of experts."""

from dataclasses import dataclass
from typing import Literal

from tonnage.core.errors import InputError
from tonnage.core.options import FloatType
from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer, GroupedGemm
from tonnage.spec.weights.layout import bundle_bytes, vector_bytes
from tonnage.spec.weights.tensors import Matrix, Norm, Vector

Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "relu2"]


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gating: g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and u is up, within +-limit."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class DenseMlp(BodySpec):
    """A feed-forward block: gated (SwiGLU, GeGLU) or plain.

    down(activation(gate x) * up x), or down(activation(up x)). If grouped, it is a layer's experts.
    """

    gate_up: Matrix
    down: Matrix
    activation: Activation | ClampedSwiglu
    output_gate: Matrix | None = None  # one row, whose sigmoid scales the whole output

    def __post_init__(self) -> None:
        if isinstance(self.activation, ClampedSwiglu) and len(self.gate_up.pieces) > 1:
            raise InputError(
                f"{self.gate_up.parts[0].module.format(0)} is quantized with act-order, or unlike the up projection "
                "beside it, and a clamped SwiGLU takes both in one GEMM: use another checkpoint of this model"
            )

    @property
    def gates_apart(self) -> bool:
        """Whether it has a gate that its first GEMM does not apply."""
        return len(self.gate_up.parts) == 2 and not self.gate_up.gated

    @property
    def buffers(self) -> dict[str, Buffer]:
        buffers = {"output_gate": Buffer(Arena.LSE, (1,))} if self.output_gate else {}
        if self.gates_apart:
            return buffers | {"gate_up": Buffer(Arena.QKV, (self.gate_up.rows,))}
        return buffers | {"intermediate": Buffer(Arena.QKV, (self.down.columns,))}

    @property
    def gated_width(self) -> int:
        return self.down.inputs


@dataclass(frozen=True)
class Routing:
    """An MoE router's settings: how a token picks `top_k` experts by their scores, and weighs them."""

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0
    # Experts lie in `groups`. Only the best `top_groups` count, ranked by the sum of their `group_best` best scores.
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1


@dataclass(frozen=True)
class LatentProjections:
    """The GEMMs around routed experts that work on a narrower vector than the hidden state."""

    down: Matrix
    up: Matrix  # of the experts' weighted sum


@dataclass(frozen=True)
class Moe(BodySpec):
    """A mixture-of-experts block: the weighted sum of the chosen experts, plus the shared one."""

    router: Matrix  # kept as fp32
    routing: Routing
    experts: DenseMlp
    shared: DenseMlp | None = None
    choice_bias: Vector | None = None  # added to the scores for choosing, but not for weighing
    router_norm: Norm | None = None  # in place of the branch's
    expert_scales: Vector | None = None  # multiply the chosen experts' weights, once those are normalized
    latent: LatentProjections | None = None  # the router and the shared expert still read the hidden state

    @property
    def buffers(self) -> dict[str, Buffer]:
        top_k, down = self.routing.top_k, self.experts.down
        buffers = {
            "router_logits": Buffer(Arena.ROUTER_LOGITS, (self.router.rows,)),
            "expert_weights": Buffer(Arena.EXPERT_WEIGHTS, (top_k,)),
            "expert_order": Buffer(Arena.EXPERT_ORDER, (top_k,), "int32"),
            "expert_starts": Buffer(Arena.EXPERT_STARTS, (self.router.rows + 1,), "int32", per_row=False),
            "intermediate": Buffer(Arena.QKV, (top_k, down.columns)),
            "expert_out": Buffer(Arena.EXPERT_OUT, (top_k, down.rows)),
        }
        if self.latent:
            buffers["latent"] = Buffer(Arena.ATTN_OUT, (down.rows,))
        if self.shared:
            buffers |= {f"shared_{name}": buffer for name, buffer in self.shared.buffers.items()}
        return buffers

    @property
    def expert_matrices(self) -> tuple[Matrix, ...]:
        """The routed experts' grouped matrices, as they are stored."""
        return (*self.experts.gate_up.pieces, *self.experts.down.pieces)

    @property
    def grouped_gemms(self) -> tuple[GroupedGemm, ...]:
        top_k = self.routing.top_k
        return GroupedGemm(self.experts.gate_up, top_k, shares_input=True), GroupedGemm(self.experts.down, top_k)

    @property
    def gated_width(self) -> int:
        return max(self.routing.top_k * self.experts.gated_width, self.shared.gated_width if self.shared else 0)


def expert_bytes(moe: Moe, dtype: FloatType) -> int:
    """Of one routed expert that is off the device, where its matrices lie together as a bundle."""
    return bundle_bytes((matrix.expert(0) for matrix in moe.expert_matrices), dtype)


def exchange_sections(moe: Moe, rows: int) -> tuple[int, int, int, int]:
    """The bytes of what passes to experts off the device: the routes' starts, order and weights; the rows' vectors."""
    choices = vector_bytes(rows * moe.routing.top_k)
    return vector_bytes(moe.router.rows + 1), choices, choices, vector_bytes(rows * moe.experts.down.rows)
