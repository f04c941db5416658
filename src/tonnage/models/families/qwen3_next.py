"""Qwen3-Next: three gated delta nets to each layer of gated attention, and experts beside a gated shared one."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import GatedDeltaNet, conv_weights
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.weights.tensors import Matrix, ModuleSlice, Vector

_GATE_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def describe(b: SpecBuilder) -> ModelSpec:
    return model(b.with_defaults(num_experts=512, num_experts_per_tok=10), interleaved=True)


def model(b: SpecBuilder, *, interleaved: bool) -> ModelSpec:
    """If `interleaved`, a delta net's input projections are two modules, whose rows go by key head; or else four."""
    b = b.with_defaults(num_key_value_heads=2, head_dim=256, max_position_embeddings=32768, moe_intermediate_size=512)
    b = b.with_rope_defaults(partial_rotary_factor=0.25).with_names(norm_offset=1.0)
    b.config.require_unset("layer_scale", "use_sliding_window", "mlp_bias")
    interval = b.config.get_int("full_attention_interval", 4)

    def mixer(index: int) -> GatedDeltaNet | Attention:
        if b.layer_is(index, "linear_attention", (index + 1) % interval > 0):
            return _delta_net(b, index, interleaved)
        return _attention(b, index)

    return b.model((b.layer(i, mixer(i), _mlp(b, i)) for i in b.indices), unused=["mtp."])


def _delta_net(b: SpecBuilder, index: int, interleaved: bool) -> GatedDeltaNet:
    config, at = b.config, b.at(index, "linear_attn")
    key_heads = config.get_int("linear_num_key_heads", 16, maximum=4096)
    heads = config.get_int("linear_num_value_heads", 32, maximum=4096)
    if heads % key_heads:
        config.refuse("linear_num_key_heads", f"should divide the {heads} value heads")
    key_dim, value_dim = (config.get_int(f"linear_{kind}_head_dim", 128, maximum=1024) for kind in ("key", "value"))
    keys, values = key_heads * key_dim, heads * value_dim
    taps = config.get_int("linear_conv_kernel_dim", 4, minimum=2, maximum=16)

    def projection(**rows: int) -> Matrix:
        """The checkpoint names a module after its outputs."""
        modules = {"".join(rows): sum(rows.values())} if interleaved else rows
        return Matrix(tuple(ModuleSlice(f"{at}.in_proj_{name}", count) for name, count in modules.items()), b.hidden)

    return GatedDeltaNet(
        qkvz=projection(qkv=2 * keys + values, z=values),
        ba=replace(projection(b=heads, a=heads), kept_as="floats"),
        interleaved=interleaved,
        key_heads=key_heads,
        key_dim=key_dim,
        heads=heads,
        value_dim=value_dim,
        conv=conv_weights(f"{at}.conv1d.weight", (keys, keys, values), taps, key_heads if interleaved else 1),
        conv_activation=b.activation,
        a_log=Vector(f"{at}.A_log", heads),
        dt_bias=Vector(f"{at}.dt_bias", heads),
        norm=replace(b.norm(f"{at}.norm", value_dim), offset=0.0),
        gate_activation=config.get_choice("output_gate_type", _GATE_ACTIVATIONS, "silu"),
        out=linear(f"{at}.out_proj", b.hidden, values),
    )


def _attention(b: SpecBuilder, index: int) -> Attention:
    attention = b.with_head_norms(index, b.attention(index))
    if not b.config.get_bool("attn_output_gate", True):
        return attention
    query, key, value = attention.qkv.parts
    qkv = replace(attention.qkv, parts=(replace(query, rows=2 * query.rows), key, value))
    return replace(attention, qkv=qkv, output_gate=True)


def _mlp(b: SpecBuilder, index: int) -> DenseMlp | Moe:
    config, listed = b.config, b.config.get_list("mlp_only_layers")
    dense = index in (listed.get_int(key, minimum=0) for key in listed.values)
    if dense or not config.get_int("num_experts", minimum=0) or (index + 1) % config.get_int("decoder_sparse_step", 1):
        return b.mlp(index)
    moe = b.moe(index, "num_experts", "moe_intermediate_size", normalize=config.get_bool("norm_topk_prob", True))
    shared = b.mlp(index, "shared_expert", inner=config.get_int("shared_expert_intermediate_size", 512))
    gate = replace(linear(b.at(index, "mlp.shared_expert_gate"), 1, b.hidden), kept_as="floats")
    return replace(moe, shared=replace(shared, output_gate=gate))
