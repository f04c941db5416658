"""The gated MLP, and mixtures of them. In the equations, h is norm(x)."""

from tonnage.kernels.interface import Routes
from tonnage.layers.graph_builder import BranchIO, GraphBuilder
from tonnage.spec.model import DenseMlp, Moe


def add_dense_mlp(frame: GraphBuilder, flow: BranchIO, spec: DenseMlp) -> None:
    """down(activation(gate h) * up h), or without a gate, down(activation(up h))"""
    if spec.gates_apart:
        both = frame.buffer("wide", spec.gate_up.rows)
        frame.linear(both, flow.x, spec.gate_up, norm=flow.norm)
        frame.kernels.gate(frame.rows, inner := both[:, : spec.down.columns], both, spec.activation)
    else:
        inner = frame.buffer("wide", spec.down.columns)
        frame.linear(inner, flow.x, spec.gate_up, norm=flow.norm, activation=spec.activation)
    frame.linear(flow.out, inner, spec.down, update=flow.update)


def add_moe(frame: GraphBuilder, flow: BranchIO, spec: Moe) -> None:
    """shared(h) + the sum of weight * expert(h) over the experts that router(h) chooses"""
    experts, top_k, rows = spec.experts, spec.routing.top_k, len(flow.x)
    logits = frame.buffer("narrow", spec.router.rows)
    frame.linear(logits, flow.x, spec.router, norm=flow.norm)
    routes = Routes(
        frame.buffer("expert_weights", top_k),
        frame.array("expert_order", "int32", rows * top_k),
        frame.array("expert_starts", "int32", spec.router.rows + 1),
    )
    bias = frame.weights.vectors[spec.choice_bias] if spec.choice_bias else None
    frame.kernels.route(frame.rows, routes, logits, bias, spec.routing)

    inner, parts = frame.buffer("wide", top_k, experts.down.columns), frame.buffer("parts", top_k, experts.down.rows)
    frame.linear(inner, flow.x, experts.gate_up, norm=flow.norm, routes=routes, activation=experts.activation)
    frame.linear(parts, inner, experts.down, routes=routes)
    if spec.shared:
        add_dense_mlp(frame, flow, spec.shared)
    frame.kernels.mix(frame.rows, flow.out, parts, routes, "add" if spec.shared else flow.update)
