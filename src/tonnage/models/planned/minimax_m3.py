"""MiniMax-M3: grouped attention that reads only the blocks of keys that an indexer chooses."""

from dataclasses import replace

from tonnage.models.planned.builder import OutlineBuilder, with_outlines
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.sublayers.outline import Outline


def describe(b: OutlineBuilder) -> ModelSpec:
    b = b.overriding(**b.config.get_section("sparse_attention_config").values)

    def layer(index: int) -> Layer:
        listed = b.config.has("sparse_attention_freq") and bool(b.entry("sparse_attention_freq", index))
        is_sparse = listed and b.config.get_bool("use_sparse_attention", True)
        outlines = [] if b.layer_is(index, "full_attention", not is_sparse) else [_indexer(b, index)]
        if b.config.get_bool("attention_output_gate", False):
            outlines.append(Outline(heads=b.heads, by_head=(b.projection(index, "g_proj", b.heads * b.head_dim),)))
        return with_outlines(b.layer(index, b.with_head_norms(index, b.attention(index)), _mlp(b, index)), outlines)

    return b.model(map(layer, b.indices))


def _indexer(b: OutlineBuilder, index: int) -> Outline:
    if b.config.has("sparse_disable_index_value") and not b.entry("sparse_disable_index_value", index):
        b.assumptions.add("its indexers cache no values, though sparse_disable_index_value allows them")
    heads = b.config.get_int(b.config.first_key("sparse_num_index_heads", "index_n_heads"), 4)
    size = b.config.get_int(b.config.first_key("sparse_index_dim", "index_head_dim"), 128)
    weights = (
        b.projection(index, "index_q_proj", heads * size),
        b.projection(index, "index_k_proj", size),
        b.vector(index, "index_norms", 2 * size),
    )
    return Outline(weights, side_values=size)


def _mlp(b: OutlineBuilder, index: int) -> DenseMlp | Moe:
    if not b.has_experts(index):
        return b.mlp(index, inner=b.config.get_int("dense_intermediate_size"))
    b = b.with_names(mlp="block_sparse_moe")
    moe = b.with_names(gate_up=("w1", "w3"), down="w2").moe(index, "num_local_experts", "intermediate_size")
    return replace(moe, shared=b.mlp(index, "shared_experts", inner=b.config.get_int("shared_intermediate_size")))
