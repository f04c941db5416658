"""Kimi-Linear and Kimi-K3: delta attention between layers of latent attention. K3 has latent experts."""

from dataclasses import replace

from tonnage.models.common.builder import linear
from tonnage.models.families import deepseek
from tonnage.models.planned.builder import OutlineBuilder, with_outlines
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import DenseMlp, LatentProjections, Moe
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.weights.tensors import Vector

_KEYS = {
    "max_position_embeddings": "model_max_length",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


def describe(b: OutlineBuilder) -> ModelSpec:
    config = b.config.with_defaults(num_experts=b.config.values.get("num_local_experts"))
    b = b.overriding(**{ours: config.values.get(config.first_key(ours, theirs)) for ours, theirs in _KEYS.items()})
    b = b.with_defaults(first_k_dense_replace=1, linear_num_heads=32)
    return b.model(_layer(b, index) for index in b.indices)


def _layer(b: OutlineBuilder, index: int) -> Layer:
    """The config's lists count layers from 1."""
    mlp, outlines = _mlp(b, index), []
    if block := b.config.get_int("attn_res_block_size", 0, minimum=0):
        # Each branch attends over the sums of the earlier blocks of layers, so a step keeps them all.
        streams = (2 + index // block) * b.hidden
        outlines.append(Outline((Vector(b.at(index, "res_proj"), 4 * b.hidden),), streams=streams))
    if b.layer_is(index, "linear_attention", index + 1 in b.numbers("kda_layers", within="linear_attn_config")):
        return with_outlines(b.layer(index, b.delta_attention(index), mlp), outlines)
    attention = deepseek.latent_attention(b, index)
    if b.config.get_bool("mla_use_output_gate", False):
        outlines.append(Outline(heads=b.heads, by_head=(b.projection(index, "g_proj", attention.out.columns),)))
    sparse = b.config.get_section("dsa_config")
    if index + 1 in b.numbers(sparse.first_key("dsa_layers", "layers"), within="dsa_config"):
        heads, size = sparse.get_int("index_num_heads", 16), sparse.get_int("index_head_dim", 64)
        outlines.append(b.overriding(index_n_heads=heads, index_head_dim=size).indexer(index))
    return with_outlines(b.layer(index, attention, mlp), outlines)


def _mlp(b: OutlineBuilder, index: int) -> DenseMlp | Moe:
    if not b.has_experts(index):
        return b.mlp(index)
    b = b.with_names(mlp="block_sparse_moe")
    moe, width = b.experts_or_mlp(index), b.config.get_int("routed_expert_hidden_size", b.hidden)
    assert isinstance(moe, Moe)
    narrow = b.overriding(hidden_size=width).with_names(gate_up=("w1", "w3"), down="w2")
    moe = replace(moe, experts=narrow.moe(index, "n_routed_experts", "moe_intermediate_size").experts)
    if not b.config.has("routed_expert_hidden_size"):
        return moe
    at = b.at(index, "block_sparse_moe.routed_expert")
    down, up = linear(f"{at}_down_proj", width, b.hidden), linear(f"{at}_up_proj", b.hidden, width)
    return replace(moe, latent=LatentProjections(down, up))
