"""The gated MLP (SwiGLU or GeGLU), and mixtures of experts. In the equations, h is norm(x)."""

from collections.abc import Mapping

from tonnage.kernels.interface import Routes, Tensor
from tonnage.layers.graph_builder import BranchIO, ExpertsChosen, ExpertsNeeded, GraphBuilder
from tonnage.spec.sublayers.mlps import ClampedSwiglu, DenseMlp, Moe
from tonnage.spec.weights.tensors import Norm


def add_dense_mlp(graph: GraphBuilder, io: BranchIO, spec: DenseMlp) -> None:
    """down(activation(gate h) * up h), or without a gate, down(activation(up h))"""
    buffers = graph.buffers(spec)
    if spec.gates_apart or spec.gate_up in graph.weights.low_ranks:  # an adapter adds its part before the activation
        assert not isinstance(spec.activation, ClampedSwiglu), "only experts have it, and they take no adapters"
        gate_up = buffers["gate_up" if spec.gates_apart else "intermediate"]
        intermediate = gate_up[:, : spec.down.columns]
        graph.linear(gate_up, io.x, spec.gate_up, norm=io.norm)
        graph.kernels.act_and_mul(graph.rows, intermediate, gate_up, spec.activation)
    else:
        intermediate = buffers["intermediate"]
        graph.linear(intermediate, io.x, spec.gate_up, norm=io.norm, activation=spec.activation)
    if spec.output_gate:
        graph.linear(buffers["output_gate"], io.x, spec.output_gate, norm=io.norm)
        graph.kernels.apply_gate(graph.rows, intermediate, buffers["output_gate"], "sigmoid")
    graph.linear(io.out, intermediate, spec.down, update=io.update, spends=True)


def add_moe(graph: GraphBuilder, io: BranchIO, spec: Moe, layer: int) -> None:
    """shared(h) + the sum of weight * expert(h) over the experts that router(h) chooses"""
    buffers, exchange = graph.buffers(spec), graph.expert_exchange(layer, spec)
    router_logits = buffers["router_logits"]
    graph.linear(router_logits, io.x, spec.router, norm=spec.router_norm or io.norm)
    routes = Routes(buffers["expert_weights"], buffers["expert_order"].reshape(-1), buffers["expert_starts"])
    routes = exchange.routes if exchange else routes
    bias = graph.weights.vectors[spec.choice_bias] if spec.choice_bias else None
    scales = graph.weights.vectors[spec.expert_scales] if spec.expert_scales else None
    graph.kernels.moe_route(graph.rows, routes, router_logits, bias, spec.routing, scales)

    update = "add" if spec.shared else io.update
    routed = io._replace(update=update)  # the input and output of the routed experts
    if spec.latent:
        latent = exchange.vectors if exchange else buffers["latent"]
        graph.linear(latent, io.x, spec.latent.down, norm=io.norm)
        routed = BranchIO(latent, None, latent, "set")
    elif exchange:
        graph.norm_add(exchange.vectors, io.x, norm=io.norm)
        routed = routed._replace(x=exchange.vectors, norm=None)

    if exchange:  # a GPU runs the shared expert while the host works
        graph.hooks.append(ExpertsChosen(len(graph.kernels), layer))
    else:
        add_experts(graph, routed.x, routed.norm, spec, routes, buffers)
    if spec.shared:
        add_dense_mlp(graph, io, spec.shared)
    if exchange:
        graph.hooks.append(ExpertsNeeded(len(graph.kernels), layer, buffers))
        if graph.copies_experts:
            add_experts(graph, routed.x, None, spec, routes, buffers)

    if not exchange or graph.copies_experts:
        graph.kernels.moe_combine(graph.rows, routed.out, buffers["expert_out"], routes, routed.update)
    elif not spec.latent:
        graph.norm_add(io.out, exchange.vectors, keep=1 if update == "add" else 0)
    if spec.latent:
        graph.linear(io.out, routed.out, spec.latent.up, update=update, spends=True)


def add_experts(
    graph: GraphBuilder, x: Tensor, norm: Norm | None, spec: Moe, routes: Routes, buffers: Mapping[str, Tensor]
) -> None:
    """expert_out[i, j] = expert(norm(x[i])), for each choice that `routes` lists"""
    experts, intermediate = spec.experts, buffers["intermediate"]
    graph.linear(intermediate, x, experts.gate_up, norm=norm, routes=routes, activation=experts.activation)
    graph.linear(buffers["expert_out"], intermediate, experts.down, routes=routes, spends=True)
