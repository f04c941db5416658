"""Reads the text config of Gemma 4: its defaults, and the settings that differ from layer to layer."""

from dataclasses import replace
from typing import NamedTuple

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config
from tonnage.models.common.rope_config import rope_settings

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")


class LayerSettings(NamedTuple):
    """One layer's attention."""

    builder: SpecBuilder  # with the layer's own head size, key-value heads and RoPE
    sliding: bool
    kv_source: int | None  # the layer whose cache it reads


def text_builder(b: SpecBuilder, text_type: str) -> SpecBuilder:
    if text_type == "gemma4_unified_text":
        b.config.require_only(
            b.config.values.keys() - {"enable_moe_block", "hidden_size_per_layer_input"}, "the unified model has none"
        )
        b = b.with_defaults(max_position_embeddings=262144, sliding_window=1024, use_bidirectional_attention="vision")
    else:
        b = b.with_defaults(max_position_embeddings=131072, sliding_window=512)
        b = b.with_defaults(hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144)
    b.config.require_usual({"use_bidirectional_attention": "vision"})
    b.config.require_usual({"rope_scaling": None}, "give it in rope_parameters, under full_attention")
    activation = b.config.values.get("hidden_activation") or "gelu_pytorch_tanh"
    b.config.get_choice("hidden_activation", dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "silu")), activation)
    return (
        b.with_defaults(**_DEFAULTS).overriding(hidden_act=activation).with_names(mlp_norm="pre_feedforward_layernorm")
    )


def layer_settings(b: SpecBuilder) -> list[LayerSettings]:
    """As in transformers, the last layer has full attention whatever `layer_types` says."""
    last = b.indices[-1]
    sliding = [b.layer_is(index, "sliding_attention", (index + 1) % 6 > 0) and index < last for index in b.indices]
    first_reader = len(sliding) - b.config.get_int("num_kv_shared_layers", 0, minimum=0, maximum=last)
    sources = {kind: index for index, kind in enumerate(sliding[:first_reader])}
    if sources.keys() != set(sliding):
        b.config.refuse("num_kv_shared_layers", "a sliding and a full layer must come before those that share")

    shapes = _head_shapes(b, sliding)
    builders: dict[tuple[bool, int, int], SpecBuilder] = {}  # so that like layers share their RoPE
    settings = []
    for index, (kind, shape) in enumerate(zip(sliding, shapes, strict=True)):
        source = sources[kind] if index >= first_reader else None
        if source is not None and shapes[source] != shape:
            b.config.refuse("per_layer_config", f"layer {index} reads the cache of layer {source}, so they must agree")
        if (kind, *shape) not in builders:
            own = b.overriding(**dict(zip(_BY_LAYER, shape, strict=True)), layer_types=None)
            builders[kind, *shape] = _with_rope_of(own, "sliding_attention" if kind else "full_attention")
        settings.append(LayerSettings(builders[kind, *shape], kind, source))
    return settings


def _head_shapes(b: SpecBuilder, sliding: list[bool]) -> list[tuple[int, int]]:
    """Each layer's head size and key-value heads.

    Published configs give those of all full layers at once. transformers saves them layer by layer.
    """
    config = b.config
    usual = (b.head_dim, config.get_int("num_key_value_heads"))
    if "per_layer_config" not in config.values:
        has_own_heads = config.get_bool("attention_k_eq_v", False)
        kv_heads = config.get_int("num_global_key_value_heads", usual[1]) if has_own_heads else usual[1]
        full = (config.get_int("global_head_dim", 512, maximum=4096), kv_heads)
        return [usual if kind else full for kind in sliding]
    listed, shapes = config.get_section("per_layer_config"), [usual] * len(sliding)
    for key in listed.values:
        index = Config({"a layer's number": key}, listed.origin).get_int(
            "a layer's number", minimum=0, maximum=len(shapes) - 1
        )
        own = listed.get_section(key)
        own.require_only(_BY_LAYER)
        shapes[index] = (own.get_int("head_dim", usual[0], maximum=4096), own.get_int("num_key_value_heads", usual[1]))
    return shapes


def _with_rope_of(b: SpecBuilder, kind: str) -> SpecBuilder:
    """The settings under `kind` overrule those at the top of the config."""
    by_kind = b.config.get_section("rope_parameters")
    if not b.config.has("rope_parameters"):
        by_kind = replace(by_kind, values=_ROPES)
    by_kind.require_only(_ROPES, "Gemma 4 takes its settings under full_attention and sliding_attention")
    at_top = {key: b.config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    own = by_kind.get_section(kind).with_defaults(**at_top)
    own.get_float("rope_theta")  # it has no default
    b = b.overriding(rope_parameters=own.values, **dict.fromkeys(at_top))
    if rope_settings(b.config).values["rope_type"] != "proportional":
        own.require_usual({"partial_rotary_factor": 1}, "Gemma 4 takes it only with the rope_type proportional")
    return b
