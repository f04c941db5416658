"""MiMo-V2: keys that are wider than values, and sliding layers that have heads of their own."""

from tonnage.models.planned.builder import OutlineBuilder
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.outline import Outline


def describe(b: OutlineBuilder) -> ModelSpec:
    b = b.with_defaults(first_k_dense_replace=1).overriding(attention_chunk_size=None)
    return b.model(b.layer(index, _attention(b, index), b.experts_or_mlp(index)) for index in b.indices)


def _attention(b: OutlineBuilder, index: int) -> Outline:
    config = b.config
    usually = (
        b.entry("hybrid_layer_pattern", index) if config.has("hybrid_layer_pattern") else index and (index + 1) % 6
    )
    slides = b.layer_is(index, "sliding_attention", bool(usually))

    def size(key: str, sliding_factor: int = 1) -> int:
        full = config.get_int(key, maximum=4096)
        return config.get_int(f"swa_{key}", sliding_factor * full, maximum=4096) if slides else full

    heads, kv_heads = size("num_attention_heads"), size("num_key_value_heads", 2)
    key_size, value_size = size("head_dim"), size("v_head_dim")
    has_sinks = config.get_bool(f"add_{'swa' if slides else 'full'}_attention_sink_bias", slides)
    return Outline(
        replicated=(b.vector(index, "attention_sink_bias", heads),) if has_sinks else (),
        heads=heads,
        by_head=(b.projection(index, "q_proj", heads * key_size),),
        out=b.projection(index, "o_proj", b.hidden, heads * value_size),
        kv_heads=kv_heads,
        by_kv_head=(
            b.projection(index, "k_proj", kv_heads * key_size),
            b.projection(index, "v_proj", kv_heads * value_size),
        ),
        kv_values=key_size + value_size,
        window=config.get_int(config.first_key("sliding_window_size", "sliding_window")) if slides else None,
    )
