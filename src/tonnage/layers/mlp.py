"""The gated MLP, and mixtures of them. In the equations, h is norm(x)."""

from tonnage.kernels.interface import Routes
from tonnage.layers.graph_builder import BranchIO, GraphBuilder
from tonnage.spec.model import DenseMlp, Moe


def add_dense_mlp(graph: GraphBuilder, io: BranchIO, spec: DenseMlp) -> None:
    """down(activation(gate h) * up h), or without a gate, down(activation(up h))"""
    if spec.gates_apart:
        both = graph.buffer("wide", spec.gate_up.rows)
        graph.linear(both, io.x, spec.gate_up, norm=io.norm)
        graph.kernels.act_and_mul(graph.rows, inner := both[:, : spec.down.columns], both, spec.activation)
    else:
        inner = graph.buffer("wide", spec.down.columns)
        graph.linear(inner, io.x, spec.gate_up, norm=io.norm, activation=spec.activation)
    graph.linear(io.out, inner, spec.down, update=io.update)


def add_moe(graph: GraphBuilder, io: BranchIO, spec: Moe) -> None:
    """shared(h) + the sum of weight * expert(h) over the experts that router(h) chooses"""
    experts, top_k, rows = spec.experts, spec.routing.top_k, len(io.x)
    router_logits = graph.buffer("narrow", spec.router.rows)
    graph.linear(router_logits, io.x, spec.router, norm=io.norm)
    routes = Routes(
        graph.buffer("expert_weights", top_k),
        graph.array("expert_order", "int32", rows * top_k),
        graph.array("expert_starts", "int32", spec.router.rows + 1),
    )
    bias = graph.weights.vectors[spec.choice_bias] if spec.choice_bias else None
    graph.kernels.moe_route(graph.rows, routes, router_logits, bias, spec.routing)

    inner, expert_out = (
        graph.buffer("wide", top_k, experts.down.columns),
        graph.buffer("parts", top_k, experts.down.rows),
    )
    graph.linear(inner, io.x, experts.gate_up, norm=io.norm, routes=routes, activation=experts.activation)
    graph.linear(expert_out, inner, experts.down, routes=routes)
    if spec.shared:
        add_dense_mlp(graph, io, spec.shared)
    graph.kernels.moe_combine(graph.rows, io.out, expert_out, routes, "add" if spec.shared else io.update)
