"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, which chooses the keys that attention reads."""

from tonnage.models.families import deepseek
from tonnage.models.planned.builder import OutlineBuilder, with_outlines
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec


def describe(b: OutlineBuilder) -> ModelSpec:
    b = b.with_defaults(first_k_dense_replace=3, n_shared_experts=1, index_head_dim=128)

    def layer(index: int) -> Layer:
        indexers = [b.indexer(index)] if has_indexer(b, index) else []
        return with_outlines(b.layer(index, deepseek.latent_attention(b, index), b.experts_or_mlp(index)), indexers)

    return b.model(map(layer, b.indices))


def has_indexer(b: OutlineBuilder, index: int) -> bool:
    """Or else the layer reads the keys that an earlier layer chose."""
    config, pattern = b.config, b.config.values.get("index_topk_pattern")
    if config.has("indexer_types"):
        return b.entry("indexer_types", index) != "shared"
    if pattern is not None:
        listed = b.overriding(index_topk_pattern=list(pattern)) if isinstance(pattern, str) else b
        return listed.entry("index_topk_pattern", index) not in ("S", "shared")
    offset = config.get_int("index_skip_topk_offset", 2, minimum=0)
    return max(0, index - offset + 1) % max(1, config.get_int("index_topk_freq", 1, minimum=0)) == 0
