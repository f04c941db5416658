"""The keys of a config that no family runs: their usual names, and those that a plan leaves unread."""

import re
from collections.abc import Iterator, Sequence

from tonnage.models.common.config import Config

ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "model_dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num", "num_attention_groups"),
    "head_dim": ("kv_channels", "attention_head_dim"),
    "intermediate_size": ("ffn_dim", "ffn_hidden_size", "n_inner", "d_ff"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "max_seq_len", "max_sequence_length", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k", "moe_topk", "top_k_experts"),
    "hidden_act": ("hidden_activation", "activation_function", "activation"),
}
# Words of the keys that may change a model's memory, and those of such keys that are read here or change none.
_SIZING = re.compile(
    "index|compress|sparse|chunk|window|expert|moe|gram|shar|linear|conv|state|layer|kv|head|_dim|_size|_rank|_pattern"
    "|^hc_"
)
_UNDERSTOOD = re.compile(
    "eps|_token_|^output_|^mtp|nextn|dropout|_coef|_scal|chunk_size_feed_forward|^(use_)?sliding_window(_pattern)?$"
    "|^layer_types$|^(q|kv)_lora_rank$|^(qk_nope|qk_rope|qk|v)_head_dim$|^linear_(num_)?(key|value)_head|no_repeat"
    "|^(moe_|shared_|shared_expert_)?intermediate_size(_mlp)?$|^(n|num)_shared_experts$|^mlp_only_layers$"
    "|^decoder_sparse_step$|^interleave_moe_layer_step$"
)


def architecture_name(config: Config) -> str:
    return f"{config.get_list('architectures').values.get('architectures[0]') or config.values.get('model_type')!s:.80}"


def in_usual_keys(config: Config) -> Config:
    found = {key: config.values.get(config.first_key(key, *others)) for key, others in ALIASES.items()}
    if config.get_bool("multi_query", False) and not config.get_bool("new_decoder_architecture", False):
        found["num_key_value_heads"] = 1
    return config.overriding(**found)


def unread_keys(config: Config) -> list[str]:
    """Those that are set, and whose names suggest that they change the memory."""
    usual = {*ALIASES, *(alias for aliases in ALIASES.values() for alias in aliases)}
    keys = (key for key, value in config.values.items() if value and key not in usual)
    return [key for key in keys if _SIZING.search(key) and not _UNDERSTOOD.search(key)]


def unread_keys_note(keys: Sequence[str]) -> Iterator[str]:
    if keys:
        yield f"these keys, which it does not understand, take no memory: {', '.join(keys):.400}"
