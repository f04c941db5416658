"""Nemotron-H and Nemotron 3: each layer is one branch, of Mamba-2, attention without RoPE, an MLP or experts."""

import math
from collections.abc import Callable
from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.config import Config
from tonnage.models.families.deepseek import with_expert_groups
from tonnage.spec.layer import Body
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import conv_weights
from tonnage.spec.sublayers.mamba import Mamba2
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import DenseMlp, LatentProjections, Moe, Routing
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Vector

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "n_group": 1, "topk_group": 1}
_NAMES = {"embedding": "model.embeddings", "final_norm": "model.norm_f", "mixer_norm": "norm", "mixer": "mixer"}
_INFINITY = (math.inf, "Infinity", {"__float__": "Infinity"})  # the last is how transformers 5 writes it


def describe(b: SpecBuilder) -> ModelSpec:
    b.config.require_unset("sliding_window", "block_configs")
    bodies, eps = _bodies(b.config), b.config.get_float("layer_norm_epsilon", 1e-5)
    b = b.with_defaults(**_DEFAULTS).with_names(**_NAMES).overriding(rms_norm_eps=eps, layer_types=None)
    spec = b.model((b.layer(i, body(b, i), None) for i, body in enumerate(bodies)), unused=["mtp."])
    return replace(spec, prefix_aliases=(("backbone.", "model."),))


def _bodies(config: Config) -> list[Callable[[SpecBuilder, int], Body]]:
    """What describes each layer. As in transformers, `num_hidden_layers` is not read."""
    key = config.first_key("layers_block_type", "layer_types", "hybrid_override_pattern")
    kinds = config.values.get(key)
    if not isinstance(kinds, str | list) or not 0 < len(kinds) <= 4096:
        config.refuse(key, "should give the kind of each layer, for up to 4,096 layers")
    known: dict[str, Callable[[SpecBuilder, int], Body]] = {"M": _mamba, "*": _attention, "E": _moe, "-": _dense}
    if isinstance(kinds, list):
        known = {"mamba": _mamba, "attention": _attention, "moe": _moe, "mlp": _dense}
        known |= {"linear_attention": _mamba, "full_attention": _attention}
    listed = config.overriding(**{key: list(kinds)}).get_list(key)
    return [listed.get_choice(entry, known) for entry in listed.values]


def _mamba(b: SpecBuilder, index: int) -> Mamba2:
    config, at = b.config, b.at(index, "mixer")
    heads = config.get_int("mamba_num_heads", 128, maximum=4096)
    head_dim = config.get_int("mamba_head_dim", 64, maximum=1024)
    state_dim = config.get_int("ssm_state_size", 128, maximum=512)
    groups_key = config.first_key("mamba_n_groups", "n_groups")
    groups = config.get_int(groups_key, 8)
    if heads % groups:
        config.refuse(groups_key, f"should divide the {heads} Mamba heads")
    taps = config.get_int(config.first_key("mamba_d_conv", "conv_kernel"), 4, minimum=2, maximum=16)
    has_conv_bias = config.get_bool(config.first_key("mamba_conv_bias", "use_conv_bias"), True)
    inner, bias = heads * head_dim, config.get_bool("use_bias", False)
    channels = inner + 2 * groups * state_dim
    min_dt, max_dt = _step_limits(config)
    return Mamba2(
        in_proj=linear(f"{at}.in_proj", inner + channels + heads, b.hidden, bias),
        groups=groups,
        heads=heads,
        head_dim=head_dim,
        state_dim=state_dim,
        conv=conv_weights(f"{at}.conv1d.weight", (channels,), taps, 1),
        conv_bias=Vector(f"{at}.conv1d.bias", channels) if has_conv_bias else None,
        conv_activation=config.get_choice("mamba_hidden_act", {"silu": "silu", "swish": "silu"}, "silu"),
        a_log=Vector(f"{at}.A_log", heads),
        dt_bias=Vector(f"{at}.dt_bias", heads),
        d=Vector(f"{at}.D", heads),
        norm=b.norm(f"{at}.norm", inner),
        out=linear(f"{at}.out_proj", b.hidden, inner, bias),
        min_dt=min_dt,
        max_dt=max_dt,
    )


def _step_limits(config: Config) -> tuple[float, float]:
    """`time_step_min` and `time_step_max` only set up training."""
    key = config.first_key("mamba_dt_limit", "time_step_limit")
    if not config.has(key):
        return 0.0, math.inf
    limits = config.get_list(key, 2)
    low = limits.get_float(f"{key}[0]", positive=False)
    high = math.inf if limits.values[f"{key}[1]"] in (None, *_INFINITY) else limits.get_float(f"{key}[1]")
    if low > high:
        config.refuse(key, "its first limit should not be above its second")
    return low, high


def _attention(b: SpecBuilder, index: int) -> Attention:
    return replace(b.attention(index), rope=Rope(()))


def _dense(b: SpecBuilder, index: int) -> DenseMlp:
    return _mlp(b, b.at(index, "mixer"), b.hidden, b.config.get_int("intermediate_size"))


def _mlp(b: SpecBuilder, at: str, width: int, inner: int, count: int = 1) -> DenseMlp:
    """It has no gate."""
    bias = count == 1 and b.config.get_bool("mlp_bias", False)
    up, down = linear(f"{at}.up_proj", inner, width, bias), linear(f"{at}.down_proj", width, inner, bias)
    activation = b.config.get_choice("mlp_hidden_act", {"relu2": "relu2", "silu": "silu", "gelu": "gelu"}, "relu2")
    return DenseMlp(replace(up, count=count), replace(down, count=count), activation)


def _moe(b: SpecBuilder, index: int) -> Moe:
    config, at = b.config, b.at(index, "mixer")
    config.get_int("n_shared_experts", 1, maximum=1)
    count = config.get_int(config.first_key("num_local_experts", "n_routed_experts"), 8, minimum=2, maximum=65536)
    top_k = config.get_int("num_experts_per_tok", 2, maximum=count)
    normalize, scale = config.get_bool("norm_topk_prob", True), config.get_float("routed_scaling_factor", 1)
    width, bias = config.get_int("moe_latent_size", b.hidden), config.get_bool("mlp_bias", False)
    latent = LatentProjections(
        linear(f"{at}.fc1_latent_proj", width, b.hidden, bias), linear(f"{at}.fc2_latent_proj", b.hidden, width, bias)
    )
    moe = Moe(
        router=replace(linear(f"{at}.gate", count, b.hidden), kept_as="fp32"),
        routing=Routing(top_k, "sigmoid", normalize, scale),
        experts=_mlp(b, at + ".experts.{}", width, config.get_int("moe_intermediate_size", 7688), count),
        shared=_mlp(b, f"{at}.shared_experts", b.hidden, config.get_int("moe_shared_expert_intermediate_size", 7688)),
        choice_bias=Vector(f"{at}.gate.e_score_correction_bias", count),
        latent=latent if config.has("moe_latent_size") else None,
    )
    return with_expert_groups(b.overriding(topk_method="noaux_tc"), moe)
