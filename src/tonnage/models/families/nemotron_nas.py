"""Nemotron-NAS (DeciLM): Llama after a search has narrowed, flattened or removed each half of each layer."""

from tonnage.core.sizes import round_up
from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.config import Config
from tonnage.spec.layer import Body, Layer, Projection
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    blocks = b.config.get_list("block_configs", len(b.indices))

    def layer(index: int) -> Layer:
        block = blocks.get_section(f"block_configs[{index}]")
        return b.layer(
            index, _mixer(b, index, block.get_section("attention")), _mlp(b, index, block.get_section("ffn"))
        )

    return b.model(map(layer, b.indices))


def _mixer(b: SpecBuilder, index: int, half: Config) -> Body | None:
    if _is_cut(half, "n_heads_in_group"):
        return _remnant(b, half, b.at(index, "self_attn.linear_attn"))
    group = half.get_int("n_heads_in_group")
    if b.heads % group:
        half.refuse("n_heads_in_group", f"should divide the {b.heads} attention heads")
    return b.overriding(num_key_value_heads=b.heads // group).attention(index)


def _mlp(b: SpecBuilder, index: int, half: Config) -> Body | None:
    if _is_cut(half, "ffn_mult", "intermediate_size"):
        return _remnant(b, half, b.at(index, "mlp.linear_mlp"))
    if half.has("intermediate_size"):
        return b.mlp(index, inner=half.get_int("intermediate_size"))
    width = min(2 * half.get_float("ffn_mult") * b.hidden / 3, 2**31)  # an absurd factor must not overflow
    return b.mlp(index, inner=round_up(max(1, int(width)), 256))


def _is_cut(half: Config, *size_keys: str) -> bool:
    """Windows, sink tokens and whatever else the search may add are refused."""
    half.require_unset(*(key for key in half.values if key not in ("no_op", "replace_with_linear", *size_keys)))
    return half.get_bool("no_op", False) or half.get_bool("replace_with_linear", False)


def _remnant(b: SpecBuilder, half: Config, module: str) -> Projection | None:
    return None if half.get_bool("no_op", False) else Projection(linear(module, b.hidden, b.hidden))
