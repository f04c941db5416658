"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention; GLM-4.7-Flash has its latent attention too."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.families import deepseek
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention


def describe(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, moe_intermediate_size=1408)
    b = _adapted(b.with_defaults(n_routed_experts=128, num_experts_per_tok=8))
    b = b.with_rope_defaults(partial_rotary_factor=0.5)

    def attention(index: int) -> Attention:
        plain = b.attention(index, out_bias=False)
        return b.with_head_norms(index, plain) if b.config.get_bool("use_qk_norm", False) else plain

    return b.model((b.layer(i, attention(i), deepseek.mlp(b, i)) for i in b.indices), deepseek.mtp_prefixes(b))


def describe_flash(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256, max_position_embeddings=202752)
    b = b.with_defaults(n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536)
    return deepseek.describe_v3(_adapted(b.with_defaults(routed_scaling_factor=1.8)))


def _adapted(b: SpecBuilder) -> SpecBuilder:
    b = b.with_defaults(n_shared_experts=1, first_k_dense_replace=1, n_group=1, topk_group=1, norm_topk_prob=True)
    return b.with_defaults(scoring_func="sigmoid", topk_method="noaux_tc", rms_norm_eps=1e-5)
