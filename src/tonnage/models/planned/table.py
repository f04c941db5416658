"""The architectures that are planned, but not run."""

import re
from collections.abc import Callable

from tonnage.models.common.config import Config
from tonnage.models.planned import (
    deepseek_v4,
    deepseek_v32,
    glm5_next,
    kimi_linear,
    llama4,
    mimo_v2,
    minimax_m3,
    qwen4_exp,
)
from tonnage.models.planned.builder import OutlineBuilder
from tonnage.spec.model import ModelSpec

# By the start of the architecture's name, before ForCausalLM or ForConditionalGeneration.
PLANNED: dict[str, Callable[[OutlineBuilder], ModelSpec]] = {
    "DeepseekV32": deepseek_v32.describe,
    "DeepseekV4": deepseek_v4.describe_v4,
    "DeepseekV41": deepseek_v4.describe_v41,
    "GlmMoeDsa": deepseek_v32.describe,
    "Glm5Next": glm5_next.describe,
    "KimiLinear": kimi_linear.describe,
    "KimiK3": kimi_linear.describe,
    "KimiK31": kimi_linear.describe,
    "Llama4": llama4.describe,
    "MiMoV2": mimo_v2.describe,
    "MiMoV2Flash": mimo_v2.describe,
    "MiMoV2Omni": mimo_v2.describe,
    "MiniMaxM3Sparse": minimax_m3.describe,
    "MiniMaxM3VL": minimax_m3.describe,
    "Qwen4Exp": qwen4_exp.describe,
    "Qwen4Moe": qwen4_exp.describe,
}
# The keys that these families read, or that take no memory, of those whose names suggest that they do.
KNOWN_KEYS = re.compile(
    r"^(index_(head_dim|n_heads|topk.*|skip_topk_offset|kpool.*|share_for_mtp_iteration|block_size|local_blocks)"
    r"|indexer_(types|rope_interleave|budget|compress_ratio|head_dim|kv_heads|n_heads)|(kv|index)_source_layer_ids"
    r"|compress_(ratios|rates|rope_.*)|candidate_.*|dspark_.*|o_lora_rank|num_hash_layers|hc_(mult|count|lowrank)"
    r"|hc_sinkhorn_iters|engram_(layer_ids|num_embeddings|max_ngram_size|.*vocab_size|n_heads|head_dim)"
    r"|ple_(layer_ids|embed_dim|conv_kernel_size)|ngram_(size|vocab_size_base)|(heads_per|make|split)_ngram.*"
    r"|linear_(attn_config|conv_kernel_dim|head_dim|num_heads|lower_bound)|attn_res_block_size|activation_situ_.*"
    r"|swa_(num_attention_heads|num_key_value_heads|head_dim|v_head_dim)|hybrid_layer_pattern|sliding_window_size"
    r"|attention_chunk_size|no_rope_layers?(_interval)?|sparse_attention_config|rotary_dim|dense_intermediate_size"
    r"|moe_(layers|layer_freq|renormalize|router_.*)|mlp_layer_types|expert_dtype|routed_expert_hidden_size"
    r"|num_expert(s_per_token|_group)|latent_moe_use_norm|number_of_conv_states|ep_size|ignore_index|mm_.*"
    r"|for_llm_compressor)$"
)


def planned_family(config: Config) -> str | None:
    """Its key in `PLANNED`. A config that names no architecture is known by its `model_type`."""
    names = config.values.get("architectures") or str(config.values.get("model_type")).removesuffix("_text")
    first = str(names[0] if isinstance(names, list) else names)
    stem = first.removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration").replace("_", "").lower()
    return next((key for key in PLANNED if key.lower() == stem), None)
