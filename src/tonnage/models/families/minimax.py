"""MiniMax-Text-01 and M1: Mixtral with lightning attention in most layers, and scaled residuals."""

import math
from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.families import mixtral
from tonnage.spec.layer import Branch, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import LinearAttention
from tonnage.spec.weights.tensors import Norm

# A branch's name in the original configs, and in those of transformers.
_FULL, _LINEAR, _MLP = ("full_attention", "full_attn"), ("linear_attention", "linear_attn"), ("mlp", "mlp")
_DERIVED_TABLES = ("slope_rate", "query_decay", "key_decay", "diagonal_decay")  # transformers saves them


def describe_original(b: SpecBuilder) -> ModelSpec:
    if b.heads.bit_count() > 1:  # only then does the original code order its decays differently
        b.config.refuse("num_attention_heads", "Tonnage supports a power of two in this architecture")
    return describe(b.with_defaults(postnorm=False))


def describe(b: SpecBuilder) -> ModelSpec:
    b = with_rotary_dim(mixtral.adapted(b))
    config = b.config
    # Shared experts are refused. A config says that it has none with 0, or with [0].
    if config.values.get("shared_intermediate_size") != [0] and config.get_int(
        "shared_intermediate_size", 0, minimum=0
    ):
        config.require_unset("shared_intermediate_size")
    if config.has("attn_type_list"):
        types = config.get_list("attn_type_list", len(b.indices))
        is_linear = [types.get_int(key, minimum=0, maximum=1) == 0 for key in types.values]
    else:
        is_linear = [b.layer_is(i, "linear_attention", i % 2 == 1) for i in b.indices]
    b = b.overriding(layer_types=None)

    def scaled(branch: Branch, names: tuple[str, str]) -> Branch:
        alpha, beta = (
            config.get_float(config.first_key(f"layernorm_{names[0]}_{factor}", f"{names[1]}_{factor}_factor"), 1)
            for factor in ("alpha", "beta")
        )
        return replace(
            branch, normalized_residual=config.get_bool("postnorm", True), residual_scale=alpha, output_scale=beta
        )

    def layer(index: int) -> Layer:
        mixer = _lightning(b, index) if is_linear[index] else b.attention(index, sliding=True)
        first, second = b.layer(index, mixer, mixtral.experts(b, index)).branches
        return Layer((scaled(first, _LINEAR if is_linear[index] else _FULL), scaled(second, _MLP)))

    tables = (b.at(i, "self_attn", table) for i in b.indices if is_linear[i] for table in _DERIVED_TABLES)
    return b.model(map(layer, b.indices), unused=tables)


def with_rotary_dim(b: SpecBuilder) -> SpecBuilder:
    """MiniMax's configs give the number of a head's values that RoPE turns."""
    if not b.config.has("rotary_dim"):
        return b
    # RoPE rounds the factor down, and the half keeps that from losing a value.
    return b.overriding(partial_rotary_factor=(b.config.get_int("rotary_dim", maximum=b.head_dim) + 0.5) / b.head_dim)


def _lightning(b: SpecBuilder, index: int) -> LinearAttention:
    """Heads forget at ALiBi's rates, and deeper layers forget more slowly."""
    at, width = b.at(index, "self_attn"), b.heads * b.head_dim
    pace = 1 - index / max(1, len(b.indices) - 1) + 1e-5
    return LinearAttention(
        qkv=linear(f"{at}.qkv_proj", 3 * width, b.hidden),
        activation=b.activation,
        decays=tuple(math.exp(-pace * 2 ** (-8 * (head + 1) / b.heads)) for head in range(b.heads)),
        head_dim=b.head_dim,
        norm=Norm(f"{at}.norm", width, eps=1e-6),
        gate=linear(f"{at}.output_gate", width, b.hidden),
        out=linear(f"{at}.out_proj", b.hidden, width),
    )
