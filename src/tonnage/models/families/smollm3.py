"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.rope import Rope


def describe(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=True)
    b = b.with_rope_defaults(rope_theta=2e6)
    config = b.config
    listed, interval = config.get_list("no_rope_layers"), config.get_int("no_rope_layer_interval", 4)
    if 0 < len(listed.values) < len(b.indices):
        config.refuse("no_rope_layers", f"should have an entry for each of the {len(b.indices)} layers")

    def attention(index: int) -> Attention:
        has_rope = listed.get_bool(f"no_rope_layers[{index}]", (index + 1) % interval > 0)  # 1 means that it has
        layer = b.attention(index, sliding=not has_rope and config.get_bool("use_sliding_window", False))
        return layer if has_rope else replace(layer, rope=Rope(()))

    return b.model(b.layer(i, attention(i), b.mlp(i)) for i in b.indices)
