"""DeepSeek-V2 and V3, and so R1: latent attention, and many small experts beside shared ones."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.rope_config import rope_settings, yarn_gain
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import LatentAttention
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.weights.tensors import Matrix, ModuleSlice, Norm, Vector

_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = {"n_routed_experts": 64, "n_shared_experts": 2, "scoring_func": "softmax", "topk_method": "greedy"}
_V3 = {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_GROUP_BEST = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}  # the scores that rank a group; 0 is no groups
_INNER_EPS = 1e-6  # the norms inside attention ignore rms_norm_eps


def describe_v2(b: SpecBuilder) -> ModelSpec:
    if b.config.get_bool("norm_topk_prob", False):  # V2 scales only weights that it does not normalize
        b = b.overriding(routed_scaling_factor=1)
    return _describe(b.with_defaults(**_V2))


def describe_v3(b: SpecBuilder) -> ModelSpec:
    return _describe(b.with_defaults(**_V3))


def _describe(b: SpecBuilder) -> ModelSpec:
    config = b.config.with_defaults(**_SIZES)
    b = b.with_defaults(**_SIZES).overriding(head_dim=config.get_int("qk_rope_head_dim", maximum=4096))
    b = b.with_names(interleaved_rope=config.get_bool("rope_interleave", True))
    return b.model((b.layer(i, latent_attention(b, i), mlp(b, i)) for i in b.indices), mtp_prefixes(b))


def mtp_prefixes(b: SpecBuilder) -> list[str]:
    """The MTP layers, which only make drafts, are numbered on from the model's."""
    key = b.config.first_key("num_nextn_predict_layers", "num_mtp_layers")
    return [b.at(len(b.indices) + i, "") for i in range(b.config.get_int(key, 1, minimum=0, maximum=4096))]


def latent_attention(b: SpecBuilder, index: int) -> LatentAttention:
    config, at, heads = b.config, b.at(index, "self_attn"), b.heads
    rope_dim = config.get_int("qk_rope_head_dim", minimum=0, maximum=4096)
    rank, nope_dim, v_head_dim = (
        config.get_int(key, maximum=65536) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    bias = config.get_bool("attention_bias", False)
    query_rank = config.get_int("q_lora_rank", 0, minimum=0)

    def expansion(rows: int, start: int) -> Matrix:
        part = ModuleSlice(
            f"{at}.kv_b_proj", rows, start, of_rows=heads * (nope_dim + v_head_dim), stride=nope_dim + v_head_dim
        )
        return Matrix((part,), rank, count=heads, kept_as="floats")

    return LatentAttention(
        query_down=linear(f"{at}.q_a_proj", query_rank, b.hidden, bias) if query_rank else None,
        query_norm=Norm(f"{at}.q_a_layernorm", query_rank, _INNER_EPS) if query_rank else None,
        query=linear(
            f"{at}.q_b_proj" if query_rank else f"{at}.q_proj", heads * (nope_dim + rope_dim), query_rank or b.hidden
        ),
        latent=linear(f"{at}.kv_a_proj_with_mqa", rank + rope_dim, b.hidden, bias),
        latent_norm=Norm(f"{at}.kv_a_layernorm", rank, _INNER_EPS),
        expand_keys=replace(expansion(nope_dim, 0), transposed=True),
        expand_values=expansion(v_head_dim, nope_dim),
        out=linear(f"{at}.o_proj", b.hidden, heads * v_head_dim, bias),
        scale=(nope_dim + rope_dim) ** -0.5 * _temperature(b) ** 2,
        rope=b.rope,
    )


def _temperature(b: SpecBuilder) -> float:
    """YaRN's gain also applies to the values that do not turn."""
    settings = rope_settings(b.config)
    if settings.values["rope_type"] == "default":
        return 1.0
    return yarn_gain(settings.get_float("factor", 1), settings.get_float("mscale_all_dim", 0, positive=False))


def mlp(b: SpecBuilder, index: int) -> DenseMlp | Moe:
    config = b.config
    dense = index < config.get_int("first_k_dense_replace", 0, minimum=0) or index % config.get_int("moe_layer_freq", 1)
    if config.has("mlp_layer_types"):
        kinds = config.get_list("mlp_layer_types", len(b.indices))
        dense = kinds.get_choice(f"mlp_layer_types[{index}]", {"dense": True, "sparse": False})
    if dense or not config.has("n_routed_experts"):
        return b.mlp(index)
    moe = b.moe(
        index,
        "n_routed_experts",
        "moe_intermediate_size",
        score=config.get_choice("scoring_func", {"softmax": "softmax", "sigmoid": "sigmoid"}),
        normalize=config.get_bool("norm_topk_prob", False),
        scale=config.get_float("routed_scaling_factor", 1),
    )
    if shared := config.get_int("n_shared_experts", 0, minimum=0):
        moe = replace(moe, shared=b.mlp(index, "shared_experts", inner=shared * moe.experts.down.columns))
    if config.values["topk_method"] == "noaux_tc":
        moe = replace(moe, choice_bias=Vector(b.at(index, "mlp.gate.e_score_correction_bias"), moe.router.rows))
    return with_expert_groups(b, moe)


def with_expert_groups(b: SpecBuilder, moe: Moe) -> Moe:
    config, experts = b.config, moe.router.rows
    best = config.get_choice("topk_method", _GROUP_BEST)
    if not best:
        return moe
    groups = config.get_int("n_group", 1)
    if experts % groups or experts // groups < best:
        config.refuse("n_group", f"should divide the {experts} experts into groups of {best} or more")
    top_groups = config.get_int("topk_group", groups, maximum=groups)
    if top_groups * (experts // groups) < moe.routing.top_k:
        config.refuse("topk_group", f"so few groups do not hold the {moe.routing.top_k} experts of a token")
    return replace(moe, routing=replace(moe.routing, groups=groups, top_groups=top_groups, group_best=best))
