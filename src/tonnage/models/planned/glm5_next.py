"""GLM-5.3-Flash: three layers of delta attention to each of sparse latent attention, with hyper-connections."""

from dataclasses import replace

from tonnage.models.families import deepseek
from tonnage.models.planned.builder import OutlineBuilder, with_outlines
from tonnage.models.planned.deepseek_v32 import has_indexer
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.outline import Outline


def describe(b: OutlineBuilder) -> ModelSpec:
    b = b.with_defaults(first_k_dense_replace=3, n_shared_experts=1, linear_num_heads=64, qk_rope_head_dim=0)
    return b.model(_layer(b, index) for index in b.indices)


def _layer(b: OutlineBuilder, index: int) -> Layer:
    mlp = b.experts_or_mlp(index)
    streams = [b.hyper_connections(index)] if b.config.get_bool("mhc", True) else []
    listed = b.numbers("kda_layers", within="linear_attn_config")
    if b.layer_is(index, "linear_attention", index in listed if listed else index % 4 != 3):
        return with_outlines(b.layer(index, b.delta_attention(index), mlp), streams)
    indexers = [_pooling_indexer(b, index)] if has_indexer(b, index) else []
    return with_outlines(b.layer(index, deepseek.latent_attention(b, index), mlp), [*streams, *indexers])


def _pooling_indexer(b: OutlineBuilder, index: int) -> Outline:
    if not b.config.get_bool("index_kpool_compress", True):
        return b.indexer(index)
    tokens, size = b.config.get_int("index_kpool", 16, maximum=4096), b.config.get_int("index_head_dim")
    indexer = b.indexer(index, tokens)
    pooling = (
        b.floats(index, "indexer.index_kpool_compress_gate", size),
        b.vector(index, "indexer.index_kpool_compress_ape", tokens * size),
    )
    return replace(indexer, replicated=(*indexer.replicated, *pooling), pending_tokens=tokens, pending_values=2 * size)
