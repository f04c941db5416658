"""Gemma 2: norms before and after each branch, a window in every other layer, and capped scores and logits."""

from collections.abc import Iterable
from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def describe(b: SpecBuilder) -> ModelSpec:
    b = adapted(b).with_defaults(vocab_size=256000, max_position_embeddings=8192)
    b = b.with_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    return model(b, (b.attention(i, sliding=i % 2 == 0) for i in b.indices))


def adapted(b: SpecBuilder) -> SpecBuilder:
    # This only refuses other activations: the two names are one function.
    b.config.get_choice("hidden_activation", dict.fromkeys(("gelu_pytorch_tanh", "gelu_new")), "gelu_pytorch_tanh")
    b = b.with_defaults(**_DEFAULTS).overriding(hidden_act="gelu_pytorch_tanh")  # Gemma never reads its own hidden_act
    return b.with_names(mlp_norm="pre_feedforward_layernorm", norm_offset=1.0)


def model(b: SpecBuilder, attentions: Iterable[Attention]) -> ModelSpec:
    scale, score_cap = (
        b.config.get_float("query_pre_attn_scalar", 256) ** -0.5,
        _cap(b.config, "attn_logit_softcapping"),
    )

    def layer(index: int, attention: Attention) -> Layer:
        plain = b.layer(index, replace(attention, scale=scale, score_cap=score_cap), b.mlp(index))
        return b.with_output_norms(index, plain, "post_attention_layernorm", "post_feedforward_layernorm")

    spec = b.model(map(layer, b.indices, attentions))
    return replace(spec, embedding_scale=b.hidden**0.5, logit_cap=_cap(b.config, "final_logit_softcapping"))


def _cap(config: Config, key: str) -> float | None:
    return config.get_float(key) if config.has(key) else None
