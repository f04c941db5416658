"""Qwen3-MoE: Qwen3 with experts for some or all of its MLPs."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.families import qwen2
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import DenseMlp, Moe


def describe(b: SpecBuilder) -> ModelSpec:
    b = qwen2.adapted(b.with_defaults(num_key_value_heads=4, num_experts_per_tok=8, moe_intermediate_size=768))
    config = b.config
    count_key = config.first_key("num_local_experts", "num_experts")
    listed = config.get_list("mlp_only_layers")
    dense = {listed.get_int(key, minimum=0) for key in listed.values}

    def mlp(index: int) -> DenseMlp | Moe:
        if index in dense or (index + 1) % config.get_int("decoder_sparse_step", 1):
            return b.mlp(index)
        return b.moe(index, count_key, "moe_intermediate_size", normalize=config.get_bool("norm_topk_prob", False))

    return b.model(b.layer(i, b.with_head_norms(i, b.attention(i, sliding=True)), mlp(i)) for i in b.indices)
